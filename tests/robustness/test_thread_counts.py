"""The same bits on 1, 2, 3, 7 and 64 threads, at sizes that are odd, and large enough to be shared by many."""

import itertools

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.embeddings.reference import OPTIMIZERS, all_rows, random_features, values_of
from tests.jagged.reference import offsets_of
from tests.robustness import function_entries
from tests.support import FLOAT_DTYPES, assert_same_bits, assert_same_bits_on_any_thread_count

# One sequence long enough to be cut, among many short ones.
LENGTHS = [*np.random.default_rng(0).integers(0, 30, 150), 1201, 0, 3]
OFFSETS, TOTAL, COUNT = offsets_of(LENGTHS), int(sum(LENGTHS)), len(LENGTHS)
QUERIES = offsets_of([length * 2 // 3 for length in LENGTHS])
CHOSEN = torch.arange(400) * 75 % COUNT
SHORT_BAGS = torch.arange(41) * 10  # of CHOSEN


def layers(dtype):
    return lambda first, second: hr.PackedLayers([(first, first[:, 0], "relu"), (second, None, "gelu")], dtype)


def scores(dtype, samples):
    tables = hr.Embeddings([hr.Table("a", 1009, 16, features=list("uvwxyz"))])
    bottom = hr.PackedLayers([(normal(16, 13).numpy(), None, "relu")], dtype)
    batch = hr.Batch(np.arange(samples * 30) % 1009, np.arange(samples * 6 + 1) * 5)
    top = layers(dtype)(normal(523, 37), normal(259, 523))
    return hr.PackedDLRM(tables, bottom, top)(normal(samples, 13).numpy(), batch)


def with_biases_and_dropout(q, k, v, position_bias, time_bias):
    times = torch.arange(TOTAL) ** 2 // 50
    biases = {"position_bias": position_bias, "time_bias": time_bias, "query_times": times, "key_times": times}
    return hr.jagged_attention(q, k, v, OFFSETS, causal=True, dropout=0.3, seed=1, **biases)


def with_masks(q, k, v):
    return hr.jagged_attention(q, k, v, QUERIES, kv_offsets=OFFSETS, window=300, num_targets=OFFSETS.diff() // 3)


# A function, and the shapes of its floating arguments.
TRAINED = {
    "linear": (lambda x, w, b: hr.linear(x, w, b, "gelu"), [(611, 259), (301, 259), (301,)]),
    "linear, one output": (lambda x, w, b: hr.linear(x, w, b, "sigmoid"), [(9001, 67), (1, 67), (1,)]),
    "linear, one row": (hr.linear, [(1, 1031), (1033, 1031), (1033,)]),
    "matmul": (hr.matmul, [(37, 53, 61), (37, 61, 47)]),
    "matmul, deep": (hr.matmul, [(7, 40009), (40009, 11)]),
    "dot_interaction, dense": (lambda x, dense: hr.dot_interaction(x, dense=dense), [(401, 26, 40), (401, 40)]),
    "dot_interaction": (hr.dot_interaction, [(523, 27, 19)]),
    "dropout": (lambda x: hr.dropout(x, 0.3, seed=1), [(2003, 259)]),
    "linear_cross_entropy": (
        lambda x, w, b: hr.linear_cross_entropy(x, w, CHOSEN[:70], bias=b),
        [(70, 19), (6203, 19), (6203,)],
    ),
    "linear_cross_entropy, few items": (
        lambda x, w: hr.linear_cross_entropy(x, w, CHOSEN.repeat(16)),
        [(6400, 19), (COUNT, 19)],
    ),
    "linear_cross_entropy, no bias": (lambda x, w: hr.linear_cross_entropy(x, w, CHOSEN[:70]), [(70, 19), (4203, 19)]),
    "gather_dot": (lambda x, w: hr.gather_dot(x, w, CHOSEN.repeat(40).view(500, 32)), [(500, 67), (COUNT, 67)]),
    "top_k": (lambda x, w: hr.top_k(x, w, 20)[0], [(400, 35), (1501, 35)]),
    "top_k, few queries": (lambda x, w: hr.top_k(x, w, 20)[0], [(2, 35), (20011, 35)]),
    "top_k, some queries": (lambda x, w: hr.top_k(x, w, 20, exclude=(CHOSEN, SHORT_BAGS))[0], [(40, 35), (6007, 35)]),
    "layer_norm": (hr.layer_norm, [(2003, 259), (259,), (259,)]),
    "layer_norm, long rows": (hr.layer_norm, [(3, 150001), (150001,), (150001,)]),
    "rms_norm": (hr.rms_norm, [(30011, 17), (17,)]),
    "softmax": (hr.softmax, [(2003, 259)]),
    "softmax, one row": (hr.softmax, [(1, 500009)]),
    "jagged_to_padded_dense": (lambda x: hr.jagged_to_padded_dense(x, OFFSETS, 23, 1.5), [(TOTAL, 131)]),
    "dense_to_jagged": (lambda x: hr.dense_to_jagged(x, OFFSETS), [(COUNT, 23, 131)]),
    "jagged_dense_add": (lambda x, y: hr.jagged_dense_add(x, OFFSETS, y), [(TOTAL, 131), (COUNT, 23, 131)]),
    "jagged_dense_mul": (lambda x, y: hr.jagged_dense_mul(x, OFFSETS, y), [(TOTAL, 131), (COUNT, 23, 131)]),
    "jagged_softmax": (lambda x: hr.jagged_softmax(x, OFFSETS), [(TOTAL, 131)]),
    "jagged_index_select": (lambda x: hr.jagged_index_select(x, OFFSETS, CHOSEN)[0], [(TOTAL, 67)]),
    "jagged_reduce": (lambda x: hr.jagged_reduce(x, OFFSETS, "mean"), [(TOTAL, 131)]),
    "jagged_reduce, max": (lambda x: hr.jagged_reduce(x, OFFSETS, "max"), [(TOTAL, 131)]),
    "jagged_repeat": (lambda x: hr.jagged_repeat(x, OFFSETS), [(COUNT, 131)]),
    "jagged_dense_bmm": (lambda x, y: hr.jagged_dense_bmm(x, OFFSETS, y), [(TOTAL, 53), (COUNT, 53, 47)]),
    "jagged_jagged_bmm": (lambda x, y: hr.jagged_jagged_bmm(x, y, OFFSETS), [(TOTAL, 53), (TOTAL, 47)]),
    "jagged_attention": (lambda *qkv: hr.jagged_attention(*qkv, OFFSETS), [(TOTAL, 1, 19)] * 3),
    "jagged_attention, causal silu": (
        lambda *qkv: hr.jagged_attention(*qkv, OFFSETS, causal=True, activation="silu"),
        [(TOTAL, 2, 11)] * 3,
    ),
    "jagged_attention, biases and dropout": (with_biases_and_dropout, [*[(TOTAL, 1, 11)] * 3, (1, 41), (29,)]),
    "jagged_attention, masks": (with_masks, [(int(QUERIES[-1]), 1, 11), (TOTAL, 1, 11), (TOTAL, 1, 11)]),
}
SERVED = {
    "lengths_to_offsets": lambda dtype: hr.lengths_to_offsets(np.arange(1_000_003) % 7),
    "jagged_positions": lambda dtype: hr.jagged_positions(OFFSETS * 50),
    "pack_weight": lambda dtype: hr.linear(normal(3, 1031), hr.pack_weight(normal(1033, 1031), dtype)),
    "top_k": lambda dtype: hr.top_k(normal(9, 35), hr.pack_weight(normal(20011, 35), dtype), 20),
    "PackedLayers": lambda dtype: layers(dtype)(normal(523, 259), normal(131, 523))(normal(2, 259)),
    "PackedLayers.__call__": lambda dtype: layers(dtype)(normal(523, 259), normal(131, 523))(normal(401, 259)),
    "PackedLayers.after_interaction": lambda dtype: layers(dtype)(normal(259, 367), normal(1, 259)).after_interaction(
        normal(401, 16), normal(401, 26 * 16)
    ),
    "PackedDLRM": lambda dtype: scores(dtype, 1),
    "PackedDLRM.__call__": lambda dtype: scores(dtype, 401),
}
NUMBERS = torch.randn(1_200_000, generator=torch.Generator().manual_seed(0))


def normal(*shape, start=0):
    return NUMBERS[start : start + int(np.prod(shape))].view(shape)


def test_every_operator_is_here():
    assert {entry.name for entry in function_entries.OPERATORS + function_entries.PACKED} <= {*TRAINED, *SERVED}


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", TRAINED)
def test_results_and_gradients(name, dtype):
    function, shapes = TRAINED[name]
    leaves = [normal(*shape, start=n).to(dtype).requires_grad_() for n, shape in enumerate(shapes)]
    grad = normal(*function(*leaves).shape, start=7).to(dtype)

    def compute():
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad)

    assert_same_bits_on_any_thread_count(compute)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", SERVED)
def test_results(name, dtype):
    assert_same_bits_on_any_thread_count(lambda: SERVED[name](dtype))


TABLES = [
    hr.Table("skewed", 5, 67, features=["x", "y"]),
    hr.Table("mean", 20011, 19, "mean", dtype="bfloat16"),
    hr.Table("unpooled", 3001, 9, None, dtype="float16"),
    hr.Table("max", 1009, 21, "max", optimizer=hr.Ftrl(0.1, l1=0.01)),
    hr.Table("frozen", 1009, 4, trainable=False),
]
FEATURES = [random_features(np.random.default_rng(n), TABLES, 2003, 8, weighted=n == 1) for n in range(2)]
FEATURES[1]["max"] = FEATURES[1]["max"][:2]  # which takes no weights


def grads_for(outputs):
    return {name: normal(*out.shape) for name, out in values_of(outputs).items()}


def trained(emb):
    seen = []
    for batch in emb.pipeline(map(hr.Batch.from_dict, FEATURES)):
        seen += values_of(outputs := emb.lookup_features(batch)).values()
        emb.update(batch, grads_for(outputs))
    emb.write_rows("mean", np.arange(9001) % 4001, normal(9001, 19))
    emb.restore(emb.checkpoint())
    emb.delete_rows("mean", np.arange(0, 20011, 3))
    seen += [emb.contains("mean", np.arange(20011)), *emb.top_k("mean", normal(9, 19), 20)]
    return [*seen, *all_rows(emb)]


def trained_as_a_module(emb):
    """Two backward passes, with trained sample weights and tied rows, and then one clipped step."""
    weights = torch.tensor(FEATURES[1]["x"][2], requires_grad=True)
    for features in FEATURES[0], FEATURES[1] | {"x": (*FEATURES[1]["x"][:2], weights)}:
        outputs = values_of(emb.lookup_features(hr.Batch.from_dict(features))) | {"tied": emb.rows("mean")}
        torch.autograd.backward(list(outputs.values()), list(grads_for(outputs).values()))
    norm = hr.nn.clip_grad_norm_(emb, 1.0)
    emb.optimizer.step()
    return [norm, weights.grad, *all_rows(emb)]


def served(emb):
    batch = hr.Batch.from_dict(FEATURES[1])
    copies = [emb.quantize(dtype) for dtype in ("int8", "int4", "float16")]
    return [out for copy in copies for out in values_of(copy.lookup_features(batch)).values()]


@pytest.mark.parametrize(
    ("work", "optimizer"),
    [*((trained, each) for each in OPTIMIZERS), (trained_as_a_module, OPTIMIZERS[2]), (served, None)],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_tables_in_every_place(work, optimizer, tmp_path):
    paths = (tmp_path / str(number) for number in itertools.count())

    def compute():
        results = []
        for options in {}, {"cache_bytes": 300_000}, {"cache_bytes": 2**24, "path": next(paths)}:
            with (hr.nn.Embeddings if work is trained_as_a_module else hr.Embeddings)(
                TABLES, optimizer, **options
            ) as emb:
                results.append(work(emb))
            assert_same_bits(results[-1], results[0])
        return results[0]

    assert_same_bits_on_any_thread_count(compute)
