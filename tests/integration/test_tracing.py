"""The functions under torch.compile, other tracers and autocast."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import hotrow as hr
import hotrow.nn
from hotrow.ops.registry import OPERATORS
from tests.support import assert_near, assert_same_bits, jit_trace, run_python


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def examples():
    """Arguments for each operator. Those that have a derivative get leaves."""
    torch.manual_seed(0)
    plain, offsets, picks = torch.randn, torch.tensor([0, 2, 2, 7]), torch.tensor([2, 0, 2])
    nested = [torch.tensor([0, 1, 3]), offsets]
    q, k, v = plain(7, 2, 4), plain(7, 2, 4), plain(7, 2, 3)
    attended = torch.ops.hotrow.jagged_attention(q, k, v, offsets, True, "softmax", 0.5)
    biases = leaf(2, 5), leaf(9)
    options = [torch.tensor([0, 1, 3, 7]), picks // 2, *biases, torch.arange(7), torch.arange(7) * 3, picks[0], 3, 0.2]
    constant = [each.detach() if torch.is_tensor(each) else each for each in options]
    return {
        "linear": (leaf(2, 5, 4), leaf(3, 4), leaf(3), "relu"),
        "linear_keeping_input": (leaf(5, 4), leaf(3, 4), None, "gelu"),
        "activation_backward": (plain(5, 3), plain(5, 3), "silu"),
        "sum_rows": (plain(5, 3).bfloat16(),),
        "packed_linear": (plain(5, 4), hr.pack_weight(plain(3, 4), "int8").words_like(q), 3, "int8", None, None),
        "matmul": (leaf(2, 4, 5), leaf(2, 4, 3), True, False),
        "dot_interaction": (leaf(3, 4, 5),),
        "dot_interaction_backward": (plain(3, 6), plain(3, 4, 5)),
        "joined_interaction": (leaf(3, 5), leaf(3, 4, 5)),
        "joined_interaction_backward": (plain(3, 15), plain(3, 5), plain(3, 4, 5)),
        "dropout": (leaf(5, 4), torch.tensor(7), 0.3),
        "linear_cross_entropy": (leaf(3, 4), leaf(5, 4), plain(5), picks, 0.5, -100, "mean", True, True),
        "linear_cross_entropy_backward": (
            plain(3),
            plain(3, 4),
            plain(5, 4),
            None,
            picks,
            plain(4, 3),
            0.5,
            0,
            True,
            True,
        ),
        "gather_dot": (leaf(3, 4), leaf(5, 4), picks[:, None]),
        "gather_dot_backward": (plain(3, 1), plain(3, 4), plain(5, 4), picks[:, None], True, True),
        "top_k": (leaf(3, 4), leaf(9, 4), 2, torch.arange(7), offsets),
        "packed_top_k": (plain(5, 4), hr.pack_weight(plain(3, 4), "int8").words_like(q), 3, "int8", 2, None, None),
        "layer_norm": (leaf(5, 4), leaf(4), leaf(4), 1e-5),
        "rms_norm": (leaf(5, 4), None, 1e-5),
        "softmax": (leaf(5, 4),),
        "layer_norm_backward": (plain(5, 4), plain(5, 4), plain(4), 1e-5, True),
        "rms_norm_backward": (plain(5, 4), plain(5, 4), None, 1e-5, False),
        "softmax_backward": (plain(5, 4), plain(5, 4)),
        "jagged_to_padded_dense": (leaf(7, 3), [2, 4], -1.0, nested),
        "jagged_padded_product": (leaf(7, 3), leaf(7, 3), [4], [offsets]),
        "dense_to_jagged": (leaf(3, 4, 2), None, [offsets]),
        "jagged_dense_add": (leaf(7, 2), leaf(2, 2, 4, 2), nested),
        "jagged_dense_mul": (leaf(7, 2), leaf(3, 4, 2), [offsets]),
        "jagged_softmax": (leaf(7, 2), offsets),
        "jagged_softmax_backward": (plain(7, 2), plain(7, 2), offsets),
        "jagged_index_select": (leaf(7, 2), offsets, picks),
        "jagged_index_select_backward": (plain(12, 2), offsets, picks, 7),
        "jagged_reduce": (leaf(7, 2), offsets, "max"),
        "jagged_max_backward": (plain(3, 2), plain(7, 2), plain(3, 2), offsets),
        "jagged_repeat": (leaf(3, 2), offsets, None, False),
        "jagged_positions": (offsets, 7),
        "lengths_to_offsets": (picks,),
        "jagged_dense_bmm": (leaf(7, 2), offsets, leaf(3, 2, 4)),
        "jagged_jagged_bmm": (leaf(7, 2), leaf(7, 4), offsets),
        "jagged_attention": (leaf(7, 2, 4), leaf(7, 2, 4), leaf(7, 2, 3), offsets, True, "softmax", 0.5),
        "jagged_attention_backward": (v, q, k, v, *attended, offsets, True, "softmax", 0.5),
        "jagged_attention_with_options": (leaf(7, 2, 4), k, leaf(7, 2, 3), offsets, True, "silu", 0.5, *options),
        "jagged_attention_with_options_backward": (
            v,
            q,
            k,
            v,
            *attended,
            offsets,
            True,
            "softmax",
            0.5,
            True,
            *constant,
        ),
    }


@pytest.mark.parametrize("name", [operator.name for operator in OPERATORS])
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.hotrow, name).default, examples()[name])
    assert set(results.values()) == {"SUCCESS"}


# Dropout takes any shape, and tests/dense has its refusals.
DENSE_AND_NORMS = [each.name for each in OPERATORS if not re.search("jagged|lengths|dropout", each.name)]


@pytest.mark.parametrize("name", DENSE_AND_NORMS)
def test_operands_that_do_not_go_together_are_refused_below_the_facade(name):
    arguments = examples()[name]
    positions = [position for position, argument in enumerate(arguments) if torch.is_tensor(argument)]
    for position in positions:
        given = arguments[position].detach()
        wrong = [given.to(torch.int8)]
        if len(positions) > 1:
            wrong += [given.new_ones(()), given.new_ones([size + 64 for size in given.shape])]
        for operand in wrong:
            with pytest.raises((TypeError, ValueError)):
                getattr(torch.ops.hotrow, name)(*arguments[:position], operand, *arguments[position + 1 :])


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ops.hotrow.dot_interaction(torch.ones(4, 5)),
        lambda: torch.ops.hotrow.matmul(torch.ones(9, 2, 2), torch.ones(1, 2, 2), False, False),
        lambda: torch.ops.hotrow.matmul(torch.ones(2), torch.ones(2), False, False),
        lambda: jit_trace(hr.linear, (torch.ones(2, 3), torch.ones(4, 3)))(torch.ones(2, 999), torch.ones(4, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_axes_that_do_not_fit_are_refused_below_the_facade(call):
    with pytest.raises((ValueError, RuntimeError), match=r"too few axes|do not go together"):
        call()


class EveryFunction(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm, self.rms = hr.nn.Linear(6, 24, activation="silu"), hr.nn.LayerNorm(6), hr.nn.RMSNorm(8)

    def forward(self, x, lengths):
        offsets = hr.lengths_to_offsets(lengths)
        q, k, v = self.project(self.norm(x)).view(-1, 3, 2, 4).unbind(1)
        rows = self.rms(hr.jagged_attention(q, k, v, offsets, causal=True).flatten(1))
        rows = hr.jagged_dense_bmm(hr.jagged_softmax(rows, offsets), offsets, hr.jagged_jagged_bmm(rows, rows, offsets))
        padded = hr.softmax(hr.jagged_to_padded_dense(rows, offsets, 5))
        rows = hr.jagged_dense_mul(hr.jagged_dense_add(rows, offsets, padded), offsets, padded)
        picked, _ = hr.jagged_index_select(rows, offsets, lengths % 2)
        total = picked.sum() + hr.dense_to_jagged(padded, offsets).square().sum()
        return hr.dot_interaction(hr.matmul(padded, padded.mT)).sum() + total


def loss_and_gradients(run, model, lengths):
    torch.manual_seed(len(lengths))
    loss = run(torch.randn(sum(lengths), 6), torch.tensor(lengths))
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_trains_on_every_batch_size(backend):
    model = EveryFunction()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for stance, lengths in (
        ("default", [3, 9, 1]),
        ("fail_on_recompile", [2, 4, 0, 11, 5]),
        ("fail_on_recompile", [7, 7]),
    ):
        with torch.compiler.set_stance(stance):
            results = loss_and_gradients(compiled, model, lengths)
        for pair in zip(results, loss_and_gradients(model, model, lengths), strict=True):
            assert_near(*pair)


def test_attention_with_every_option_and_the_reductions_make_one_graph():
    def loss(x, offsets, targets, position_bias, time_bias):
        times = hr.jagged_positions(offsets, total=x.shape[0]) * 5
        centred = x - hr.jagged_repeat(hr.jagged_reduce(x, offsets, "mean"), offsets)
        masks = {"kv_offsets": offsets, "num_targets": targets, "window": 4, "dropout": 0.2}
        biases = {"position_bias": position_bias, "time_bias": time_bias, "query_times": times, "key_times": times}
        return hr.jagged_reduce(hr.jagged_attention(x, x, centred, offsets, **masks, **biases), offsets, "max").sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in ("default", [3, 9, 1]), ("fail_on_recompile", [2, 4, 1, 11, 5]):
        leaves, results = (leaf(sum(lengths), 2, 8), leaf(2, 7), leaf(6).half()), []
        for run in compiled, loss:
            torch.manual_seed(0)
            with torch.compiler.set_stance(stance):
                out = run(
                    leaves[0], hr.lengths_to_offsets(torch.tensor(lengths)), torch.tensor(lengths) // 2, *leaves[1:]
                )
            results.append((out, *torch.autograd.grad(out, leaves)))
        assert_same_bits(*results)


def test_padding_trains_in_one_graph_without_fullgraph():
    """Only `fullgraph` lets a size depend on data, so the gradient's must be known."""
    graphs, offsets, values = CompileCounterWithBackend("aot_eager"), torch.tensor([0, 2, 2, 7]), leaf(7, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: hr.jagged_to_padded_dense(x * 2, offsets, 4).sum(), backend=graphs)
    compiled(values).backward()
    assert graphs.frame_count == 1
    assert values.grad[:, 0].tolist() == [2, 2, 2, 2, 2, 2, 0]


def test_compiling_needs_no_import_beforehand():
    code = """
    import torch, hotrow as hr
    x, packed = torch.randn(5, 4), hr.pack_weight(torch.randn(3, 4).numpy())
    run = lambda x: hr.softmax(hr.linear(x, packed))
    print(torch.equal(torch.compile(run, fullgraph=True, backend="eager")(x), run(x)))
    """
    assert run_python(code=code) == "True\n"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [jit_trace, lambda model, x: torch.export.export(model, (x,)).module()])
def test_other_tracers_record_the_call_and_not_its_result(trace):
    model = torch.nn.Sequential(hr.nn.Linear(4, 3), hr.nn.LayerNorm(3)).requires_grad_(False)
    x = torch.randn(5, 4)
    assert_same_bits(trace(model, torch.randn(5, 4))(x), model(x))


def test_forward_mode_derivatives_are_refused_and_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        hr.softmax(torch.autograd.forward_ad.make_dual(torch.randn(3), torch.ones(3)))


def test_autocast_narrows_products_as_it_does_torchs():
    x, weight, bias, offsets = leaf(20, 32), leaf(8, 32), leaf(8), torch.tensor([0, 20])
    with torch.autocast("cpu"):
        result = hr.linear(x, weight, bias)
        others = [
            hr.matmul(x, weight.T),
            hr.dot_interaction(x[None]),
            hr.jagged_dense_bmm(result, offsets, weight[None]),
            hr.jagged_jagged_bmm(result, x, offsets),
            hr.jagged_attention(x[:, None], x[:, None], result[:, None], offsets),
        ]
        assert hr.layer_norm(x).dtype == torch.float32
    assert {each.dtype for each in (result, *others)} == {torch.bfloat16}
    assert_near(result, F.linear(x.bfloat16().double(), weight.bfloat16().double(), bias.double()))
    result.sum().backward()
    assert weight.grad.dtype == torch.float32
    assert_near(weight.grad.bfloat16(), x.bfloat16().double().sum(0).expand(8, 32))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant):
    model, lengths = EveryFunction(), torch.tensor([3, 4])
    gradients = []
    for run in model, lambda *inputs: checkpoint(model, *inputs, use_reentrant=reentrant):
        model.zero_grad()
        run(torch.ones(7, 6).cumsum(0).cumsum(1).sin().requires_grad_(), lengths).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_same_bits(*gradients)


def test_inference_mode():
    model, inputs = EveryFunction(), (torch.randn(7, 6), torch.tensor([3, 4]))
    with torch.inference_mode():
        result = model(*inputs)
    assert result.is_inference()
    assert_same_bits(result, model(*inputs))
