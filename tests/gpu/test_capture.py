"""The public functions and their gradients in CUDA graphs: real ones on a GPU, and otherwise those of capture.py."""

import pytest
import torch

import hotrow as hr
from hotrow.gpu import retrieval
from tests.gpu.capture import capture
from tests.gpu.test_public_calls import DENSE, HEADS, ROWS, cuda, draw  # noqa: F401  (cuda is a fixture)
from tests.support import assert_near

pytestmark = pytest.mark.unrouted

# What each holds when it is captured, when it is replayed, and when it is bad.
CONTENTS = {
    "offsets": ([0, 1, 1, 2, 12], [0, 5, 7, 12, 12], [0, 9, -(2**40), 2**40, 12]),
    "outer": ([0, 3, 4], [0, 1, 4], [0, 2**40, 4]),
    "kv_offsets": ([0, 3, 6, 9, 12], [0, 2, 4, 8, 12], [0, 3, 6, 9, 13]),
    "num_targets": ([0, 1, 2, 0], [2, 0, 1, 1], [0, 4, 0, 0]),
    "lengths": ([1, 0, 1, 10], [5, 2, 5, 0], [5, -2, 5, 4]),
    "ids": ([-1, 0, 1, 4] * 3, [3, 2, -1, -1, 0, 0] * 2, [0, 2**40, -7] * 4),
}


def with_every_option(q, k, v, bias, offsets, kv_offsets, num_targets):
    times = torch.arange(12, device=q.device) ** 2
    options = {"position_bias": bias, "time_bias": bias[0], "query_times": times, "key_times": times, "window": 3}
    options |= {"kv_offsets": kv_offsets, "num_targets": num_targets, "dropout": 0.25, "seed": 1}
    return hr.jagged_attention(q, k, v, offsets, **options)


def loss(x, weight, bias, ids):
    return hr.linear_cross_entropy(x, weight, ids, bias=bias, ignore_index=-1)


# A function, the shapes of its floating arguments, and the names of the others.
CALLS = {
    "linear": (lambda *operands: hr.linear(*operands, "gelu"), [DENSE, (8, 8), (8,)], ""),
    "layer_norm": (hr.layer_norm, [DENSE, (8,), (8,)], ""),
    "rms_norm": (lambda x, weight: hr.softmax(hr.rms_norm(x, weight)), [DENSE, (8,)], ""),
    "products": (lambda x: hr.dot_interaction(hr.matmul(x, x)), [DENSE], ""),
    "to padded": (lambda x, offsets: hr.jagged_to_padded_dense(x, offsets, 6, 1.5), [ROWS], "offsets"),
    "nested": (lambda x, *levels: hr.jagged_to_padded_dense(x, levels, [2, 6]), [ROWS], "outer offsets"),
    "to jagged": (lambda x, offsets: hr.dense_to_jagged(x, offsets, total=12), [DENSE], "offsets"),
    "add": (lambda x, y, offsets: hr.jagged_dense_add(x, offsets, y), [ROWS, DENSE], "offsets"),
    "mul": (lambda x, y, offsets: hr.jagged_dense_mul(x, offsets, y), [ROWS, DENSE], "offsets"),
    "softmax": (hr.jagged_softmax, [ROWS], "offsets"),
    "mean": (lambda x, lengths: hr.jagged_reduce(x, hr.lengths_to_offsets(lengths), "mean"), [ROWS], "lengths"),
    "max": (lambda x, offsets: hr.jagged_reduce(x, offsets, "max"), [ROWS], "offsets"),
    "repeat": (lambda x, o: hr.jagged_repeat(x, o, total=12) * hr.jagged_positions(o, total=12), [(4,)], "offsets"),
    "dense_bmm": (lambda x, y, offsets: hr.jagged_dense_bmm(x, offsets, y), [ROWS, DENSE], "offsets"),
    "jagged_bmm": (hr.jagged_jagged_bmm, [ROWS, ROWS], "offsets"),
    "attention": (hr.jagged_attention, [HEADS] * 3, "offsets"),
    "options": (with_every_option, [*[HEADS] * 3, (2, 7)], "offsets kv_offsets num_targets"),
    "cross entropy": (loss, [ROWS, (5, 8), (5,)], "ids"),
    "gather_dot": (lambda x, weight, ids: hr.gather_dot(x, weight, ids.view(4, 3)), [(4, 8), ROWS], "ids"),
    "top_k": (lambda x, items, *exclude: hr.top_k(x, items, 2, exclude=exclude)[0], [(4, 8), ROWS], "ids offsets"),
}


def on_device(values):
    return torch.tensor(values, device="cuda")


def report_of_bad_contents():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    with pytest.raises(ValueError, match="an earlier call was given bad offsets or ids"):
        hr.Batch(on_device([1]), on_device([0, 1]))


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_follows_new_contents_and_reports_bad_ones(gpu, monkeypatch, name):
    monkeypatch.setattr(retrieval, "_CHUNK_ELEMENTS", 40)
    function, shapes, names = CALLS[name]
    floats = [draw(shape, 0, torch.float32).cuda().requires_grad_(name != "top_k") for shape in shapes]
    integers = {name: on_device(CONTENTS[name][0]) for name in names.split()}

    def step(floats=floats, integers=integers):
        out = function(*floats, *integers.values())
        return out.detach(), *(torch.autograd.grad(out.square().sum(), floats) if out.requires_grad else ())

    results, replay = capture(step, gpu)
    for seed, tensor in enumerate(floats, 1):
        tensor.detach().copy_(draw(tensor.shape, seed, torch.float32))
    for each, tensor in integers.items():
        tensor.copy_(on_device(CONTENTS[each][2]))
        replay()
        assert all(result.isnan().all() for result in results), each
        report_of_bad_contents()
        tensor.copy_(on_device(CONTENTS[each][0]))
    for each, tensor in integers.items():
        tensor.copy_(on_device(CONTENTS[each][1]))
    replay()
    on_host = [each.detach().cpu().requires_grad_(each.requires_grad) for each in floats]
    for ours, expected in zip(
        results, step(on_host, {name: each.cpu() for name, each in integers.items()}), strict=True
    ):
        assert_near(ours, expected, float32_error=1e-5)


def test_a_loss_in_a_graph_leaves_ignored_rows_out(gpu):
    x, weight, bias = (draw(shape, 0, torch.float32) for shape in [ROWS, (2048, 8), (2048,)])
    targets = torch.tensor(CONTENTS["ids"][0])
    x[targets < 0] = torch.nan

    def step(x, weight, bias, targets):
        return lambda: (out := loss(x, weight, bias, targets), *torch.autograd.grad(out, [x, weight]))

    results, replay = capture(
        step(x.cuda().requires_grad_(), weight.cuda().requires_grad_(), bias.cuda(), targets.cuda()), gpu
    )
    replay()
    for pair in zip(results, step(x.requires_grad_(), weight.requires_grad_(), bias, targets)(), strict=True):
        assert_near(*pair, float32_error=1e-5)


@pytest.mark.parametrize("in_attention", [False, True])
def test_each_replay_drops_other_elements_forward_and_the_same_backward(gpu, in_attention):
    x, offsets = torch.ones(64, 1, 1, device="cuda", requires_grad=True), torch.arange(65, device="cuda")

    def step():
        out = (
            hr.jagged_attention(x.detach(), x.detach(), x, offsets, dropout=0.5) if in_attention else hr.dropout(x, 0.5)
        )
        return out.detach(), *torch.autograd.grad(out.sum(), x)

    (out, grad), replay = capture(step, gpu)
    masks = set()
    for _ in range(3):
        replay()
        assert out.tolist() == grad.tolist()
        masks.add(tuple(out.flatten().tolist()))
    assert len(masks) == 3 and all(set(mask) == {0, 2} for mask in masks)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_result_whose_size_depends_on_the_offsets_is_refused(gpu):
    offsets = on_device([0, 2, 5])
    with pytest.raises(RuntimeError, match="pass total="):
        capture(lambda: hr.jagged_positions(offsets), gpu)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("cache_bytes", [None, 999])
def test_tables_and_batches_are_refused(gpu, cache_bytes):
    emb = hr.nn.Embeddings([hr.Table("w", 4, 1, init_range=0)], hr.SGD(1), device="cuda", cache_bytes=cache_bytes)
    batch = hr.Batch(*(given := (on_device([1, 2]), on_device([0, 2]))))
    for call in lambda: hr.Batch(*given), lambda: emb(batch):
        with pytest.raises(RuntimeError, match="look the rows up outside the graph"):
            capture(call, gpu)
    emb(batch).sum().backward()
    emb.optimizer.step()
    assert emb.read_rows("w", range(4))[:, 0].tolist() == [0, -1, -1, 0]
