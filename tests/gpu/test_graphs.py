"""The back end in traced graphs, which call it without the facade's checks and may be captured in a CUDA graph."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import hotrow as hr
from hotrow import cpu, nn  # noqa: F401  (nn registers the operators)
from hotrow import gpu as backend
from hotrow.ops import ids_in_graph  # noqa: F401
from hotrow.ops.registry import OPERATORS
from tests.gpu.routing import on_device
from tests.support import assert_same_bits

ROWS, DENSE, HEADS, ROW = torch.ones(5, 4), torch.ones(2, 4, 4), torch.ones(5, 2, 4), torch.ones(4)
OFFSETS, CHOSEN = torch.tensor([0, 2, 5]), torch.tensor([1, 0])
OPTIONS = OFFSETS, CHOSEN, ROWS.T[:2], ROW, torch.arange(5), torch.arange(5), torch.tensor(1), 2, 0.5
CALLS = {
    "linear": (ROWS, DENSE[0], ROW, "relu"),
    "linear_keeping_input": (ROWS, DENSE[0], ROW, "gelu"),
    "activation_backward": (ROWS, ROWS, "relu"),
    "matmul": (DENSE, DENSE, False, True),
    "dot_interaction": (DENSE,),
    "dot_interaction_backward": (torch.ones(2, 6), DENSE),
    "dropout": (ROWS, torch.tensor(1), 0.5),
    "linear_cross_entropy": (DENSE[0, :2], DENSE[0], ROW, CHOSEN, 1.0, -100, "mean", True, True),
    "linear_cross_entropy_backward": (
        ROW[:2],
        DENSE[0, :2],
        ROWS,
        None,
        CHOSEN,
        DENSE[0, :, :2],
        1.0,
        -100,
        True,
        True,
    ),
    "gather_dot": (DENSE[0, :2], ROWS, CHOSEN[:, None]),
    "gather_dot_backward": (ROWS[:2, :1], DENSE[0, :2], ROWS, CHOSEN[:, None], True, True),
    "top_k": (DENSE[0, :2], ROWS, 3, torch.arange(5), OFFSETS),
    "layer_norm": (ROWS, ROW, ROW, 1e-5),
    "rms_norm": (ROWS, ROW, 1e-5),
    "softmax": (ROWS,),
    "layer_norm_backward": (ROWS, ROWS, ROW, 1e-5, True),
    "rms_norm_backward": (ROWS, ROWS, ROW, 1e-5, True),
    "softmax_backward": (ROWS, ROWS),
    "jagged_to_padded_dense": (ROWS, [3], 0, OFFSETS),
    "jagged_padded_product": (ROWS, ROWS, [3], OFFSETS),
    "dense_to_jagged": (DENSE, None, OFFSETS),
    "jagged_dense_add": (ROWS, DENSE, OFFSETS),
    "jagged_dense_mul": (ROWS, DENSE, OFFSETS),
    "jagged_softmax": (ROWS, OFFSETS),
    "jagged_softmax_backward": (ROWS, ROWS, OFFSETS),
    "jagged_index_select": (ROWS, OFFSETS, CHOSEN),
    "jagged_index_select_backward": (ROWS, OFFSETS, CHOSEN, len(ROWS)),
    "jagged_reduce": (ROWS, OFFSETS, "max"),
    "jagged_max_backward": (ROWS[:2], ROWS, ROWS[:2], OFFSETS),
    "jagged_repeat": (ROWS[:2], OFFSETS, len(ROWS), True),
    "jagged_positions": (OFFSETS, len(ROWS)),
    "lengths_to_offsets": (CHOSEN,),
    "jagged_dense_bmm": (ROWS, OFFSETS, DENSE),
    "jagged_jagged_bmm": (ROWS, ROWS, OFFSETS),
    "jagged_attention": (HEADS, HEADS, HEADS, OFFSETS, False, "softmax", 1.0),
    "jagged_attention_backward": (*[HEADS] * 5, torch.ones(2, 2, 5), OFFSETS, False, "softmax", 1.0),
    "jagged_attention_with_options": (HEADS, HEADS, HEADS, OFFSETS, False, "softmax", 1.0, *OPTIONS),
    "jagged_attention_with_options_backward": (
        *[HEADS] * 4,
        None,
        ROW,
        OFFSETS,
        False,
        "silu",
        1.0,
        True,
        *OPTIONS,
    ),
}
SPOILS = {
    "a row less": lambda x: x[:-1],
    "one row": lambda x: x[:1],
    "a column less": lambda x: x[..., :-1],
    "no columns": lambda x: x[..., :0],
    "an axis less": lambda x: x[0],
    "an axis more": lambda x: x[..., None],
    "reversed axes": lambda x: x.permute(*reversed(range(x.ndim))),
    "float16": torch.Tensor.half,
}
# On a GPU this is an assertion in a kernel, which ends the context.
TORCHS_BAD_INDEX = re.compile(r"index out of range in self|out of bounds for dimension \d+ with size [1-9]|out of DATA")


def refusal(function, arguments):
    try:
        function(*arguments)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        return error


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about the spoiled shapes
@pytest.mark.parametrize("name", CALLS)
def test_what_the_cpu_refuses_is_refused(gpu, name):
    on_cpu, on_gpu, given = getattr(cpu, name), on_device(getattr(backend, name), gpu), CALLS[name]
    on_gpu(*given)
    for index, argument in enumerate(given):
        for how, spoil in SPOILS.items() if torch.is_tensor(argument) and argument.ndim else ():
            spoiled = *given[:index], spoil(argument), *given[index + 1 :]
            error = refusal(on_gpu, spoiled)
            assert error or not refusal(on_cpu, spoiled), f"argument {index} with {how}"
            assert not TORCHS_BAD_INDEX.search(str(error)), f"argument {index} with {how}"


def test_only_the_tables_and_results_of_unknown_size_stay_out_of_cuda_graphs():
    tables = {"snapshot_ids", "lookup", "rows", "lookup_backward"}
    names = tables | {operator.name for operator in OPERATORS}
    left_out = {name for name in names if torch.Tag.cudagraph_unsafe in getattr(torch.ops.hotrow, name).default.tags}
    assert left_out == tables | {"jagged_index_select", "dense_to_jagged", "jagged_repeat", "jagged_positions"}


def test_a_result_whose_size_is_given_is_traced_as_one_that_a_cuda_graph_can_hold():
    def step(x):
        rows = hr.dense_to_jagged(hr.jagged_to_padded_dense(x, OFFSETS, 3), OFFSETS, total=5)
        rows = rows + hr.jagged_repeat(hr.jagged_reduce(x, OFFSETS), OFFSETS, total=5)
        return torch.autograd.grad(rows.T @ hr.jagged_positions(OFFSETS, total=5).float(), x, ROW)

    traced = make_fx(step)(x := ROWS.clone().requires_grad_())
    ours = [node.target for node in traced.graph.nodes if getattr(node.target, "namespace", "") == "hotrow"]
    assert len(ours) == 9 and not [each for each in ours if torch.Tag.cudagraph_unsafe in each.tags]
    assert_same_bits(traced(x), step(x))
