"""The public functions and dense modules, each with good arguments and a reference."""

import math
import operator
from numbers import Real

import numpy as np
import torch
import torch.nn.functional as F

import hotrow as hr
from tests.attention import reference as attention
from tests.dense.dropout_reference import kept
from tests.jagged import reference as jagged
from tests.retrieval import reference as retrieval
from tests.robustness.judge import Entry, exact, floats
from tests.robustness.variants import BAD_TYPE, BAD_VALUE, Variant
from tests.support import FLOAT_DTYPES

OFFSETS = np.array([0, 2, 2, 7])
ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu, "sigmoid": F.sigmoid}


def require(condition):
    if not condition:
        raise ValueError("that is not allowed")


def integers(values):
    values = torch.as_tensor(values, dtype=None if len(values) else torch.int64)
    require(values.ndim == 1 and values.dtype == torch.int64)
    return values


def checked(offsets, total=None):
    offsets = integers(offsets)
    require(offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all() and total in (None, offsets[-1]))
    return offsets


def count(value, least=1):
    require(least <= operator.index(value) < 2**63)
    return operator.index(value)


def number(value):
    require(isinstance(value, Real | torch.Tensor) and float(value) >= 0)
    return float(value)


def linear(x, weight, bias=None, activation=None):
    require(weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]))
    return ACTIVATIONS[activation](x @ weight.T + (0 if bias is None else bias))


def dot_interaction(x, dense=None):
    if dense is not None:
        require(x.ndim == 3 and dense.shape == x.shape[::2])
        return torch.cat([dense, dot_interaction(torch.cat([dense[:, None], x], 1))], 1)
    return torch.einsum("bid,bjd->bij", x, x)[(slice(None), *torch.tril_indices(x.shape[1], x.shape[1], -1))]


def dropout(x, p, training, seed):
    require(number(p) <= 1)
    if not training or not p:
        return x
    seed = drawn_seed() if seed is None else count(seed, 0)
    return x * kept(x.shape, float(p), seed) / ((1 - float(p)) or 1)


def linear_cross_entropy(x, weight, targets, bias, scale, ignore_index, reduction):
    require(x.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]))
    options = {"ignore_index": count(ignore_index, -(2**63)), "reduction": reduction}
    return retrieval.cross_entropy(x, weight, integers(targets), bias, float(scale), **options)


def gather_dot(x, weight, ids):
    ids = torch.as_tensor(ids)
    require(ids.ndim == 2 and len(ids) == len(x) and ((ids >= -1) & (ids < len(weight))).all())
    return retrieval.gather_dot(x, weight, ids)


def top_k(queries, items, k, exclude):
    return retrieval.best_of(queries @ items.T, count(k, 0), exclude)


def drawn_seed():
    torch.manual_seed(0)
    return int(torch.randint(2**63 - 1, ()))


def dropout_module(input, p, inplace):
    torch.manual_seed(0)
    return hr.nn.Dropout(p, inplace)(input)


def rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + number(eps)).sqrt() * (1 if weight is None else weight)


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + (0 if bias is None else bias)


def to_padded(values, offsets, max_length, padding_value):
    return jagged.to_padded(values, [checked(offsets, len(values))], [count(max_length, 0)], padding_value)


def to_jagged(dense, offsets, total=None):
    require(len(offsets) == len(dense) + 1)
    return jagged.to_jagged(dense, [ending_at(offsets, total)])


def index_select(values, offsets, indices):
    offsets, indices = checked(offsets, len(values)), integers(indices)
    require((indices >= 0).all())
    return jagged.index_select(values, offsets, indices), jagged.offsets_of(offsets.diff()[indices].tolist())


def lengths_to_offsets(lengths):
    return jagged.offsets_of([count(length, 0) for length in integers(lengths).tolist()])


def multiply(values, offsets, dense):
    covered = to_jagged(torch.ones_like(dense), checked(offsets, len(values)))
    return torch.where(covered == 1, values * to_jagged(dense, offsets), 0)


def attend(q, k, v, offsets, causal, activation, scale):
    """A row at a time, so that no masked NaN is multiplied by zero."""
    require(activation in ("softmax", "silu") and q.shape == k.shape)
    out = torch.zeros_like(v)
    for span in attention.spans(checked(offsets, len(q))):
        for row in range(span.start, span.stop):
            seen = slice(span.start, row + 1 if causal else span.stop)
            scores = (q[row] * k[seen]).sum(-1, keepdim=True) * (q.shape[2] ** -0.5 if scale is None else scale)
            out[row] = ((scores.softmax(0) if activation == "softmax" else F.silu(scores)) * v[seen]).sum(0)
    return out


def attend_with_options(q, k, v, offsets, kv_offsets, window, num_targets, dropout, seed, **biases):
    require(q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2] and number(dropout) <= 1)
    offsets, keys = checked(offsets, len(q)), checked(offsets if kv_offsets is None else kv_offsets, len(k))
    options = {"kv_offsets": keys, "window": window if window is None else count(window, 0), **biases}
    if num_targets is not None:
        options["num_targets"] = targets = integers(num_targets)
        require(((targets >= 0) & (targets <= keys.diff())).all())
    for name, rows in ("query_times", q), ("key_times", k):
        options[name] = integers(options[name])
        require(len(options[name]) == len(rows))
    out = v.new_zeros(len(q), *v.shape[1:])
    for queries, seen, scores, masked in attention.scores_of(q, k, offsets, **options):
        factors = attention.dropout_factors(scores.shape, seen.start, float(dropout), count(seed, 0))
        for row, columns in enumerate(~masked):
            weights = scores[:, row, columns].softmax(1) * factors[:, row, columns]
            out[queries.start + row] = (weights.T[..., None] * v[seen][columns]).sum(0)
    return out


def repeat(rows, offsets, total):
    require(len(rows) == len(offsets) - 1)
    return jagged.repeat(rows, ending_at(offsets, total))


def ending_at(offsets, total):
    return checked(offsets, total if total is None else count(total, 0))


def after_interaction(dense, pooled):
    features = torch.cat([dense, pooled], 1).unflatten(1, (-1, dense.shape[1]))
    return linear(torch.cat([dense, dot_interaction(features)], 1), exact(WEIGHT))


def dlrm(dense, indices, offsets):
    ids, bounds = integers(indices), checked(offsets, len(indices))
    require(dense.ndim == 2 and len(bounds) == 2 * len(dense) + 1 and ((ids >= -1) & (ids < 9)).all())
    rows = exact(DLRM["tables"].read_rows("a", ids.numpy()))
    bags = torch.stack([rows[span].sum(0) for span in attention.spans(bounds)])
    return after_interaction(linear(dense, exact(WEIGHT[:3])), torch.cat(bags.chunk(2), 1))


def thread_count(n):
    hr.set_num_threads(n)
    try:
        return n if n is None else hr.get_num_threads()
    finally:
        hr.set_num_threads(None)


def planned_volume(**sizes):
    plan = hr.plan_gemm(**sizes)
    return sum(math.prod(map(len, portion)) for portion in plan.shares)


def plan_covers(**arguments):
    plan = hr.plan_reduction(**arguments)
    return plan.grid[1] * plan.block[1] >= arguments["rows"] or not arguments["cols"]


def plan_is_possible(rows, cols, dtype, backward, with_parameters, aligned, **limits):
    require(str(dtype) in ("float32", "float16"))
    return min(count(rows, 0), count(cols, 0), *map(count, limits.values())) >= 0


def without_strings(arguments):
    """An operator that only moves elements takes any dtype. tests/jagged has strings, which the reference cannot."""
    return not any("<U" in str(getattr(arguments.get(name), "dtype", "")) for name in ("values", "dense", "rows"))


def not_for_torch(arguments):
    """The modules hand torch the inputs that hotrow does not compute. tests/integration has those."""
    x = arguments["input"]
    return isinstance(x, torch.Tensor) and x.dtype in FLOAT_DTYPES and x.is_cpu and not x.is_sparse


def loaded(module, **parameters):
    module.load_state_dict({name: torch.from_numpy(value) for name, value in parameters.items()})
    return module


def optimized(model, **options):
    return hr.optimize(small_model() if model is MODEL else model, **options)(torch.from_numpy(X))


def small_model():
    return torch.nn.Sequential(loaded(torch.nn.Linear(6, 5), weight=WEIGHT, bias=BIAS), torch.nn.ReLU())


def optimized_reference(model, inference, dtype):
    require(model is MODEL and dtype in (None, "float32"))
    return linear(exact(X), exact(WEIGHT), exact(BIAS), "relu")


X, WEIGHT, BIAS, GAIN = floats(4, 6), floats(5, 6), floats(5), floats(6)
MODEL = small_model()
JAGGED = {"values": floats(7, 3), "offsets": OFFSETS}
DLRM = {
    "tables": hr.Embeddings([hr.Table("a", 9, 3, features=["x", "y"], init_range=1.0)]),
    "bottom": hr.PackedLayers([(WEIGHT[:3], None, None)]),
    "top": hr.PackedLayers([(WEIGHT, None, None)]),
}
IDS = {"indices": np.arange(16) % 9, "offsets": np.arange(9) * 2}
NO_LAYER = [
    Variant(label, [layer], BAD_TYPE + BAD_VALUE)
    for label, layer in {"a bare weight": WEIGHT, "a pair": (WEIGHT, BIAS), "a module": MODEL[0]}.items()
]

OPERATORS = [
    Entry("linear", hr.linear, linear, {"x": X, "weight": WEIGHT, "bias": BIAS, "activation": "gelu"}),
    Entry("linear", hr.linear, linear, {"x": X, "weight": WEIGHT, "bias": BIAS, "activation": "relu"}),
    Entry("matmul", hr.matmul, lambda a, b: a @ b, {"a": floats(2, 4, 6), "b": floats(2, 6, 3)}),
    # Sums of that length need no memory, only days.
    Entry(
        "dot_interaction", hr.dot_interaction, dot_interaction, {"x": floats(2, 4, 6)}, left_out=("x = axis 2 huge",)
    ),
    Entry(
        "dot_interaction",
        hr.dot_interaction,
        dot_interaction,
        {"x": floats(2, 4, 6), "dense": floats(2, 6)},
    ),
    Entry(
        "dropout",
        hr.dropout,
        dropout,
        {"x": X, "p": 0.5, "training": True, "seed": 3},
        left_out=("seed = None",),  # the entry nn.Dropout has it
    ),
    Entry(
        "linear_cross_entropy",
        hr.linear_cross_entropy,
        linear_cross_entropy,
        {"x": X, "weight": WEIGHT, "targets": np.array([4, 0, 2, 1]), "bias": BIAS}
        | {"scale": 0.5, "ignore_index": 2, "reduction": "none"},
    ),
    # With fewer items it is the ids that are bad, and a huge number of them needs no memory.
    Entry(
        "gather_dot",
        hr.gather_dot,
        gather_dot,
        {"x": X, "weight": WEIGHT, "ids": np.arange(12).reshape(4, 3) % 5},
        left_out=("weight = axis 0",),
    ),
    Entry(
        "top_k",
        hr.top_k,
        top_k,
        {"queries": X, "items": WEIGHT, "k": 3, "exclude": ([0, 4, 1], [0, 2, 2, 3, 3])},
        left_out=("items = axis 0",),
    ),
    Entry("layer_norm", hr.layer_norm, layer_norm, {"x": X, "weight": GAIN, "bias": X[0], "eps": 0.25}),
    Entry("rms_norm", hr.rms_norm, rms_norm, {"x": X, "weight": GAIN, "eps": 0.25}),
    Entry("softmax", hr.softmax, lambda x: x.softmax(-1), {"x": X}),
    Entry(
        "jagged_to_padded_dense",
        hr.jagged_to_padded_dense,
        to_padded,
        JAGGED | {"max_length": 4, "padding_value": 1.0},
        applies=without_strings,
    ),
    Entry(
        "dense_to_jagged",
        hr.dense_to_jagged,
        to_jagged,
        {"dense": floats(3, 4, 2), "offsets": OFFSETS, "total": 7},
        applies=without_strings,
    ),
    Entry(
        "jagged_dense_add",
        hr.jagged_dense_add,
        lambda values, offsets, dense: values + to_jagged(dense, checked(offsets, len(values))),
        JAGGED | {"dense": floats(3, 4, 3)},
    ),
    Entry("jagged_dense_mul", hr.jagged_dense_mul, multiply, JAGGED | {"dense": floats(3, 4, 3)}),
    Entry(
        "jagged_softmax",
        hr.jagged_softmax,
        lambda values, offsets: jagged.softmax(values, checked(offsets, len(values))),
        JAGGED,
    ),
    Entry(
        "jagged_index_select",
        hr.jagged_index_select,
        index_select,
        JAGGED | {"indices": np.array([2, 0, 1, 2])},
        applies=without_strings,
    ),
    *(
        Entry(
            "jagged_reduce",
            hr.jagged_reduce,
            lambda values, offsets, mode: jagged.reduce(values, checked(offsets, len(values)), mode),
            JAGGED | {"mode": mode},
        )
        for mode in ("mean", "max")
    ),
    Entry(
        "jagged_repeat",
        hr.jagged_repeat,
        repeat,
        {"rows": floats(3, 2), "offsets": OFFSETS, "total": 7},
        applies=without_strings,
    ),
    Entry(
        "jagged_positions",
        hr.jagged_positions,
        lambda offsets, total: jagged.positions(ending_at(offsets, total)),
        {"offsets": OFFSETS, "total": 7},
    ),
    Entry("lengths_to_offsets", hr.lengths_to_offsets, lengths_to_offsets, {"lengths": np.array([2, 0, 5])}),
    Entry(
        "jagged_dense_bmm",
        hr.jagged_dense_bmm,
        lambda values, offsets, dense: attention.dense_bmm(values, checked(offsets, len(values)), dense),
        JAGGED | {"dense": floats(3, 3, 4)},
    ),
    Entry(
        "jagged_jagged_bmm",
        hr.jagged_jagged_bmm,
        lambda x, y, offsets: attention.jagged_bmm(x, y, checked(offsets, len(x))),
        {"x": floats(7, 3), "y": floats(7, 4), "offsets": OFFSETS},
    ),
    *(
        Entry(
            "jagged_attention",
            hr.jagged_attention,
            attend,
            {"q": floats(7, 2, 3), "k": floats(7, 2, 4)[..., 1:], "v": floats(7, 2, 5), "offsets": OFFSETS}
            | {"causal": causal, "activation": activation, "scale": 0.5},
        )
        for causal, activation in ((False, "softmax"), (True, "softmax"), (True, "silu"))
    ),
    Entry(
        "jagged_attention",
        hr.jagged_attention,
        attend_with_options,
        {"q": floats(7, 2, 3), "k": floats(9, 2, 3), "v": floats(9, 2, 5), "offsets": OFFSETS}
        | {"kv_offsets": np.array([0, 4, 5, 9]), "window": 2, "num_targets": np.array([1, 0, 2])}
        | {"position_bias": floats(2, 3), "time_bias": floats(6), "dropout": 0.25, "seed": 3}
        | {"query_times": np.arange(7) * 2, "key_times": np.arange(9)},
        # tests/attention has the drawn seed. Only the reference would copy all of a huge bias.
        left_out=("seed = None", "position_bias = axis 1 huge", "time_bias = axis 0 huge"),
    ),
]

PACKED = [
    Entry(
        "pack_weight",
        lambda x, weight, dtype, bias: hr.linear(x, hr.pack_weight(weight, dtype), bias),
        lambda x, weight, dtype, bias: require(dtype == "float32") or linear(x, weight, bias),
        {"x": X, "weight": WEIGHT, "dtype": "float32", "bias": BIAS},
    ),
    Entry(
        "PackedLayers",
        lambda layers, dtype: hr.PackedLayers(layers, dtype)(X),
        lambda layers, dtype: require(dtype == "float32") or linear(exact(X), *map(exact, layers[0])),
        {"layers": [(WEIGHT, BIAS, "relu")], "dtype": "float32"},
        {"layers": NO_LAYER},
    ),
    Entry(
        "PackedLayers.__call__",
        lambda first, second, **layer: hr.PackedLayers([tuple(layer.values())])(first, second),
        lambda first, second, **layer: linear(torch.cat([first, second], -1), **layer),
        {"first": floats(4, 2), "second": floats(4, 4), "weight": WEIGHT, "bias": BIAS, "activation": "silu"},
    ),
    Entry(
        "PackedLayers.after_interaction",
        hr.PackedLayers([(WEIGHT, None, None)]).after_interaction,
        after_interaction,
        {"dense": floats(4, 3), "pooled": floats(4, 6)},
    ),
    Entry(
        "PackedDLRM",
        lambda **parts: hr.PackedDLRM(**parts)(X, hr.Batch(**IDS)),
        lambda **parts: require(parts == DLRM) or dlrm(exact(X), **IDS),
        DLRM,
    ),
    Entry(
        "PackedDLRM.__call__",
        lambda dense, **ids: hr.PackedDLRM(**DLRM)(dense, hr.Batch(**ids)),
        dlrm,
        {"dense": X, **IDS},
    ),
]

SETTINGS = [
    Entry("set_num_threads", thread_count, lambda n: n if n is None else count(n), {"n": 3}),
    Entry(
        "plan_gemm",
        planned_volume,
        lambda m, n, k, threads: (threads is None or count(threads)) and count(m, 0) * count(n, 0) * count(k, 0),
        {"m": 300, "n": 200, "k": 100, "threads": 3},
    ),
    Entry(
        "plan_reduction",
        plan_covers,
        plan_is_possible,
        {"rows": 300, "cols": 200, "dtype": "float16", "backward": True, "with_parameters": False, "aligned": True}
        | {"multiprocessors": 80, "warp_size": 32, "max_block_threads": 512, "registers": 65536}
        | {"max_cluster_blocks": 4},
    ),
    Entry("optimize", optimized, optimized_reference, {"model": MODEL, "inference": True, "dtype": "float32"}),
]

# Their constructors are torch's, which checks the sizes.
# The modules hand these to torch, which computes or refuses them as it does for its own.
TORCHS = ("input = torch.float64", "input = torch.complex", "input = sparse", "input = on the meta device")
MODULES = [
    Entry(
        "nn.Linear",
        lambda input, activation: loaded(hr.nn.Linear(6, 5, True, activation), weight=WEIGHT, bias=BIAS)(input),
        lambda input, activation: linear(input, exact(WEIGHT), exact(BIAS), activation),
        {"input": X, "activation": "sigmoid"},
        applies=not_for_torch,
        left_out=TORCHS,
    ),
    Entry(
        "nn.Dropout",
        dropout_module,
        lambda input, p, inplace: dropout(input, p, True, None),
        {"input": X, "p": 0.5, "inplace": False},
        applies=lambda arguments: not_for_torch(arguments) and isinstance(arguments["p"], float | np.floating),
        left_out=(*TORCHS, "p = -", "p = inf", "p = 1e+300", "p = 2.5", "p = np.float32(2.5)"),  # its constructor's
    ),
    Entry(
        "nn.LayerNorm",
        lambda input, eps: loaded(hr.nn.LayerNorm(6, eps, bias=False), weight=GAIN)(input),
        lambda input, eps: layer_norm(input, exact(GAIN), None, eps),
        {"input": X, "eps": 0.25},
        applies=not_for_torch,
        left_out=TORCHS,
    ),
    Entry(
        "nn.RMSNorm",
        lambda input, eps: hr.nn.RMSNorm((4, 6), eps)(input),
        lambda input, eps: rms_norm(input.flatten(-2), None, 2**-23 if eps is None else eps).reshape(input.shape),
        {"input": floats(2, 4, 6), "eps": 0.25},
        applies=not_for_torch,
        left_out=TORCHS,
    ),
]
