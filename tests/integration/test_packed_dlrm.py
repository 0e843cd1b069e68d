"""`PackedDLRM` against the three calls that it stands for."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.support import assert_same_bits

pytestmark = pytest.mark.cpu_only

ROWS, DIM = 500, 8
TABLES = [
    hr.Table("a", ROWS, DIM, features=["x", "y"], init_range=0.5),
    hr.Table("b", ROWS, DIM, "mean", dtype="bfloat16", init_range=0.5),
]
PLACEMENTS = pytest.mark.parametrize("cache_bytes", [None, 8192], ids=["arrays", "cache"])


def stack(widths, dtype="float32", kind=np.asarray):
    random = np.random.default_rng(0)
    weights = [(random.standard_normal((n, k + 1)) / k**0.5).astype(np.float32) for k, n in pairwise(widths)]
    activations = [*["relu"] * (len(weights) - 1), None]
    layers = [(kind(w[:, 1:]), kind(w[:, 0]), each) for w, each in zip(weights, activations, strict=True)]
    return hr.PackedLayers(layers, dtype)


class Twins:
    def __init__(self, tables, hidden=(20,), **options):
        self.tables, self.bottom = tables, stack([5, *hidden, DIM], **options)
        self.top = stack([DIM + 6, *hidden, 2], **options)
        self.model = hr.PackedDLRM(tables, self.bottom, self.top)

    def in_three_calls(self, dense, batch):
        return self.top.after_interaction(self.bottom(dense), self.tables.lookup(batch))

    def in_one_call(self, dense, batch):
        self.tables.lookup = None
        try:
            return self.model(dense, batch)
        finally:
            del self.tables.lookup


def request(samples, weighted=False):
    random = np.random.default_rng(samples)
    offsets = np.cumsum([0, *random.integers(0, 4, 3 * samples)])
    weights = random.random(offsets[-1], np.float32) if weighted else None
    dense = random.standard_normal((samples, 5)).astype(np.float32)
    return dense, hr.Batch(random.integers(-1, ROWS, offsets[-1]), offsets, weights)


@pytest.mark.kernels
@PLACEMENTS
@pytest.mark.parametrize(("dtype", "hidden"), [("float32", (20,)), ("float32", (700, 300)), ("int8", (700, 1300))])
def test_the_bits_are_those_of_three_calls(cache_bytes, dtype, hidden):
    twins = Twins(hr.Embeddings(TABLES, cache_bytes=cache_bytes), hidden, dtype=dtype)
    for threads, samples in (1, 1), (1, 1), (2, 1), (3, 4), (1, 4), (2, 211):
        hr.set_num_threads(threads)
        dense, batch = request(samples, weighted=samples == 4)
        assert_same_bits(twins.in_one_call(dense[:, ::-1], batch), twins.in_three_calls(dense[:, ::-1], batch))
    assert twins.tables.stats().locked_lines == 0


@pytest.mark.parametrize("on_disk", [False, True])
def test_features_by_name_from_quantized_tables(on_disk, tmp_path):
    with hr.Embeddings(TABLES).quantize("int8", tmp_path / "tables" if on_disk else None) as tables:
        twins, dense = Twins(tables), request(2)[0]
        batch = hr.Batch.from_dict({"b": [[1, 2], []], "y": [3, -1], "x": [4, 5]})
        scores = [twins.in_one_call(dense, batch) for _ in range(2)]
        assert (tables.stats().hits, tables.stats().misses) == ((5, 5) if on_disk else (0, 0))
        assert_same_bits(scores, [twins.in_three_calls(dense, batch)] * 2)
        assert_same_bits(pickle.loads(pickle.dumps(twins.model))(dense, batch), scores[0])


@PLACEMENTS
def test_other_arguments_take_three_calls(cache_bytes):
    twins = Twins(hr.Embeddings(TABLES, cache_bytes=cache_bytes, bounds_check="ignore"))
    dense, batch = request(3)
    twins.tables.prefetch(batch)
    tensors = torch.from_numpy(dense), hr.Batch(torch.from_numpy(batch.indices), torch.from_numpy(batch.offsets))
    for arguments in (dense, batch), tensors, request(0), (dense[:1], hr.Batch([1, ROWS, 2], [0, 1, 2, 3])):
        scores = twins.model(*arguments)
        assert twins.tables.stats().locked_lines == 0
        assert_same_bits(scores, twins.in_three_calls(*arguments))


ONE, GOOD = np.ones((1, 5), np.float32), {"x": [1], "y": [2], "b": [3]}
WRONG = {
    "an id too large": (ONE, {"x": [1], "y": [2], "b": [ROWS]}),
    "a negative id": (ONE, {"x": [-2], "y": [2], "b": [3]}),
    "a missing feature": (ONE, {"x": [1], "y": [2]}),
    "an unknown feature": (ONE, {"x": [1], "y": [2], "b": [3], "c": [4]}),
    "features of two sizes": (ONE, {"x": [1], "y": [2, 3], "b": [3]}),
    "more samples": (ONE, {name: [1, 2] for name in GOOD}),
    "fewer samples": (ONE.repeat(2, 0), GOOD),
    "too narrow": (ONE[:, 1:], GOOD),
    "another dtype": (ONE.astype(np.float16), GOOD),
}


@PLACEMENTS
@pytest.mark.parametrize("name", WRONG)
def test_the_errors_are_those_of_three_calls(cache_bytes, name):
    twins, (dense, features) = Twins(hr.Embeddings(TABLES, cache_bytes=cache_bytes)), WRONG[name]
    twins.model(*request(1))
    errors = []
    for call in twins.model, twins.in_three_calls:
        with pytest.raises((IndexError, TypeError, ValueError)) as caught:
            call(dense, hr.Batch.from_dict(features))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_cache_that_is_replaced_closed_or_damaged(tmp_path):
    with hr.Embeddings(TABLES, path=tmp_path) as tables:
        twins, arguments = Twins(tables), request(9)
        tables.write_rows("a", np.arange(ROWS), np.ones((ROWS, DIM), np.float32))
        tables.checkpoint()
        expected = twins.in_one_call(*arguments)
        tables.restore()
        assert_same_bits([twins.model(*arguments), twins.in_one_call(*arguments)], [expected] * 2)
    with pytest.raises(ValueError, match="closed"):
        twins.model(*arguments)
    with hr.Embeddings.open(tmp_path, read_only=True) as tables:
        segment, one = max(tmp_path.rglob("*.rows"), key=os.path.getsize), np.float32(1).tobytes()
        with segment.open("r+b") as file:
            file.write(segment.read_bytes().replace(one * DIM, bytes(4 * DIM)))
        with pytest.raises(OSError, match=r"damaged|checksum"):
            Twins(tables).in_one_call(*arguments)
        assert tables.stats().locked_lines == 0


def test_weights_may_move_to_shared_memory():
    twins, arguments = Twins(hr.Embeddings(TABLES), kind=torch.from_numpy), request(1)
    expected = twins.in_one_call(*arguments)
    for weight, bias, _ in twins.top._layers:
        weight.words.share_memory_(), bias.share_memory_()
    assert_same_bits(twins.in_one_call(*arguments), expected)


@PLACEMENTS
def test_a_forked_child_does_not_use_its_parents_team(cache_bytes):
    hr.set_num_threads(2)
    twins, arguments = Twins(hr.Embeddings(TABLES, cache_bytes=cache_bytes), (700, 700)), request(1)
    expected = twins.in_one_call(*arguments).tobytes()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(twins.in_one_call(*arguments).tobytes() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("cache_bytes", [None, 8192, 1 << 20], ids=["arrays", "misses", "hits"])
def test_no_request_sees_half_a_write(cache_bytes):
    twins, ids = Twins(hr.Embeddings(TABLES, cache_bytes=cache_bytes)), np.arange(ROWS)
    requests, done = [request(samples) for samples in (7, 500)], threading.Event()  # the first keeps the GIL
    values, allowed = [np.full((ROWS, DIM), value, np.float32) for value in (1, 2)], set()
    for rows in values:
        twins.tables.write_rows("a", ids, rows)
        allowed |= {twins.in_three_calls(*each).tobytes() for each in requests}

    def write():
        while not done.wait(1e-4):
            values.reverse()
            twins.tables.write_rows("a", ids, values[0])

    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(write)
        try:
            seen = list(pool.map(lambda each: {twins.model(*each).tobytes() for _ in range(300)}, requests))
        finally:
            done.set()
        writer.result()
    assert set.union(*seen) <= allowed
    assert twins.tables.stats().locked_lines == 0
