"""Max pooling against torch's `embedding_bag`. tests/storage has it in every storage."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hotrow as hr
from tests.embeddings.reference import random_feature
from tests.support import assert_near, assert_same_bits

ROWS = 20


def torchs(weight, ids, offsets, weights=None, mode="max"):
    """A last row stands for -1."""
    ids, padded = torch.as_tensor(ids) % (len(weight) + 1), F.pad(weight, (0, 0, 0, 1))
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": len(weight), "include_last_offset": True}
    return F.embedding_bag(ids, padded, torch.as_tensor(offsets), **options)


def tied_tables(dim, features="max", kind=hr.nn.Embeddings, dtype="float32"):
    """Tables of small whole numbers, so that many tie and every sum is exact, and their weight for torch."""
    options = {"pooling": features} if not isinstance(features, dict) else {"features": features}
    emb = kind([hr.Table("t", ROWS, dim, dtype=dtype, **options)], hr.SGD(1))
    emb.import_weights("t", weight := whole(ROWS, dim))
    return emb, weight.requires_grad_()


def whole(*shape):
    return torch.from_numpy(np.random.default_rng(shape).integers(-4, 3, shape)).float()


def bags(seed=0, samples=12):
    ids, offsets = random_feature(np.random.default_rng(seed), ROWS, samples - 2, longest=9)
    return np.append(ids, [-1, -1]), np.append(offsets, [len(ids), len(ids) + 2])


def assert_stepped(emb, weight):
    np.testing.assert_array_equal(emb.export_weights("t"), (weight - weight.grad).detach())


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dim", [1, 4, 7, 16, 37, 64, 131])
def test_results_and_updates_are_torchs(dim, dtype):
    emb, weight = tied_tables(dim, kind=hr.Embeddings, dtype=dtype)
    batch, grad, expected = hr.Batch(*bags()), whole(12, dim), torchs(weight, *bags())
    assert_same_bits(emb.lookup(batch), expected)
    emb.update(batch, grad.numpy())
    expected.backward(grad)
    assert_stepped(emb, weight)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("dim", [3, 16, 70])
def test_quantized_tables(dim, dtype):
    emb = hr.Embeddings([hr.Table("t", ROWS, dim, "max")]).quantize(dtype)
    assert_same_bits(emb.lookup(hr.Batch(*bags())), torchs(emb.read_rows("t", torch.arange(ROWS)), *bags()))


@pytest.mark.kernels
def test_values_that_are_not_finite():
    emb = hr.Embeddings([hr.Table("t", 3, 2, "max")])
    emb.write_rows("t", [0, 1, 2], weight := torch.tensor([[torch.nan, -torch.inf], [1, -torch.inf], [2, torch.inf]]))
    ids, offsets = [0, 1, 1, 0, 1, 0, 2], [0, 2, 4, 7]
    np.testing.assert_array_equal(emb.lookup(hr.Batch(ids, offsets)), torchs(weight, ids, offsets))


def test_a_batch_that_threads_share():
    emb, weight = tied_tables(40, {"a": "max", "b": "max"})
    features = {"a": bags(1, 900), "b": bags(2, 900)}
    expected = torch.cat([torchs(weight, *each) for each in features.values()], 1)
    hr.set_num_threads(3)
    assert_same_bits(out := emb(hr.Batch.from_dict(features)), expected)
    torch.autograd.backward([out, expected], [whole(900, 80)] * 2)
    emb.optimizer.step()
    assert_stepped(emb, weight)


@pytest.mark.parametrize("used", [("a", "b", "c"), ("c",), ("b",)], ids="".join)
@pytest.mark.parametrize("by_autograd", [False, True])
def test_features_by_name(used, by_autograd):
    poolings = {"a": "max", "b": "sum", "c": "max", "d": None}
    emb, weight = tied_tables(5, poolings)
    features = {name: bags(n, 6 + n) for n, name in enumerate(poolings)}
    outputs = emb.lookup_features(batch := hr.Batch.from_dict(features))
    grads = {name: whole(*outputs[name].shape) for name in used}
    for name in used:
        assert_near(outputs[name], expected := torchs(weight, *features[name], mode=poolings[name]), float32_error=0)
        expected.backward(grads[name])
    if by_autograd:
        torch.autograd.backward([outputs[name] for name in used], list(grads.values()))
        emb.optimizer.step()
    else:
        emb.update(batch, grads)
    assert_stepped(emb, weight)


def test_accumulating_and_clipping():
    emb, weight = tied_tables(6)
    for seed in 0, 1:
        for out in emb(hr.Batch(*bags(seed))), torchs(weight, *bags(seed)):
            out.backward(whole(12, 6), retain_graph=True)
            out.sum().backward()
    assert_near(hr.nn.clip_grad_norm_(emb, 1), torch.nn.utils.clip_grad_norm_(weight, 1))
    emb.optimizer.step()
    assert_near(emb.export_weights("t"), weight - weight.grad)


def test_the_winners_are_those_of_the_lookup_and_are_not_kept():
    emb, weight = tied_tables(6)
    out = emb(batch := hr.Batch(*bags()))
    emb.import_weights("t", -weight.detach())
    (out.sum() + torchs(weight, *bags()).sum()).backward()
    assert [query.winners for query in batch._queries.values()] == [None]
    emb.optimizer.step()
    np.testing.assert_array_equal(emb.export_weights("t"), (-weight - weight.grad).detach())


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_a_batch_without_ids(offsets):
    emb, weight = tied_tables(3)
    assert_same_bits(out := emb(batch := hr.Batch([], offsets)), torch.zeros(len(offsets) - 1, 3))
    out.sum().backward()
    emb.optimizer.step()
    emb.update(batch, np.ones(out.shape, np.float32))
    assert_same_bits(emb.export_weights("t"), weight)


@pytest.mark.cpu_only
def test_compiled():
    emb, weight = tied_tables(6)
    torch.compiler.reset()
    backend = os.environ.get("HOTROW_TEST_COMPILER", "aot_eager")
    loss = torch.compile(lambda *arrays: emb(hr.Batch(*arrays)).square().sum(), backend=backend, fullgraph=True)
    (loss(*map(torch.tensor, bags())) + torchs(weight, *bags()).square().sum()).backward()
    emb.optimizer.step()
    assert_stepped(emb, weight)


def test_other_features_may_have_weights():
    emb, weight = tied_tables(6, {"a": "max", "b": "sum"})
    ids, offsets = bags(1)
    ones = torch.ones(len(bags()[0]), requires_grad=True)
    ours, theirs = (whole(len(ids)).requires_grad_() for _ in range(2))
    out = emb(hr.Batch.from_dict({"a": (*bags(), ones), "b": (ids, offsets, ours)}))
    expected = torch.cat([torchs(weight, *bags()), torchs(weight, ids, offsets, theirs, "sum")], 1)
    (out.sum() + expected.sum()).backward()
    emb.optimizer.step()
    assert_stepped(emb, weight)
    assert torch.equal(out, expected) and torch.equal(ours.grad, theirs.grad) and not ones.grad.any()


@pytest.mark.parametrize("features", [{"a": ([1], [0, 1], [1.0])}, {"a": ([1], [0, 1], [2.0]), "b": [1]}])
def test_weights_are_refused(features):
    emb, _ = tied_tables(2, {"a": "max", "b": "sum"})
    with pytest.raises(ValueError, match="feature 'a' is pooled by 'max', which takes no per-sample weights"):
        emb.lookup_features(hr.Batch.from_dict(features))


def test_from_torch_and_back_from_the_disk(tmp_path):
    bag = torch.nn.EmbeddingBag(ROWS, 3, mode="max")
    hr.nn.Embeddings.from_torch(bag, path=tmp_path / "tables").close()
    with hr.Embeddings.open(tmp_path / "tables") as emb:
        assert_same_bits(emb.lookup(hr.Batch(*bags())), torchs(bag.weight, *bags()))
