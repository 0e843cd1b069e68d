import copy
import pickle

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.embeddings.reference import Reference, all_rows, filled, random_features, values_of
from tests.support import assert_near, assert_same_bits


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "levels"), [("int8", 255), ("int4", 15)])
@pytest.mark.parametrize("weighted", [False, True])
def test_codes_are_the_nearest_and_lookups_decode_them(dtype, levels, weighted):
    tables = [
        hr.Table(f"t{dim}", 30, dim, features={f"{dim}{p}": p for p in ("sum", "mean", None)}, init_range=1)
        for dim in (1, 2, 5, 8, 9, 16, 27, 36, 64, 100, 128, 131, 150, 201, 331, 784)
    ]
    source = hr.Embeddings(tables, seed=3)
    source.write_rows("t5", [0, 1], [[7.0] * 5, [1, 2, 3, 4, 16]])
    emb = source.quantize(dtype)
    for rows, exact in zip(all_rows(emb), all_rows(source), strict=True):
        low, step = exact.min(1, keepdims=True), np.ptp(exact, 1, keepdims=True) / levels
        assert (abs(rows - exact) <= step / 2 + 1e-6).all()
        codes = (rows - low) / np.maximum(step, 1e-9)
        assert abs(codes - codes.round()).max() < 0.01
    features = random_features(np.random.default_rng(0), tables, 9, weighted=weighted)
    outputs = values_of(emb.lookup_features(hr.Batch.from_dict(features)))
    for name, expected in Reference(emb).lookup(features).items():
        assert_near(outputs[name], expected)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_the_same_rows_from_and_to_any_placement(dtype, tmp_path):
    tables, results = [hr.Table("a", 50, 7), hr.Table("b", 9, 20)], []
    for number, options in enumerate([{}, {"path": tmp_path / "live", "cache_bytes": 1 << 16}]):
        with hr.Embeddings(tables, hr.Adam(0.1), seed=2, **options) as source:
            source.update(hr.Batch([3, 40, 8], [0, 2, 3]), np.arange(27, dtype=np.float32)[None] - 9)
            results.append(all_rows(source.quantize(dtype)))
            source.quantize(dtype, tmp_path / str(number)).close()
        with hr.Embeddings.open(tmp_path / str(number), read_only=True) as emb:
            results.append(all_rows(emb))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_quantized_tables_are_read_only_and_refuse_what_they_cannot_hold():
    source = filled(hr.Table("w", 4, 4), hr.SGD(1), hr.nn.Embeddings)
    emb, weights = source.quantize("int4"), torch.tensor([0.5, 2], requires_grad=True)
    emb(hr.Batch([0, 2], [0, 2], weights)).sum().backward()
    assert weights.grad.tolist() == [4, 12]
    with pytest.raises(RuntimeError, match="read-only"):
        emb.write_rows("w", [0], torch.ones(1, 4))
    twin = hr.nn.Embeddings(source.tables).quantize("int4")
    twin.load_state_dict(emb.state_dict())
    assert_same_bits(all_rows(twin), all_rows(emb))
    with pytest.raises(ValueError, match="'int8' or 'int4'"):
        source.quantize("int2")
    source.write_rows("w", [2], torch.full((1, 4), torch.nan))
    with pytest.raises(ValueError, match="row 2 of table 'w' is not finite"):
        source.quantize("int8")


@pytest.mark.parametrize(
    ("dtype", "fits", "past"),
    [("int8", 1.7e38, 3e38), ("int4", 1.7e38, 3e38), ("float16", 65504, 7e4), ("bfloat16", 3.3e38, 3.4e38)],
)
def test_rows_that_would_become_infinite_are_refused(dtype, fits, past):
    source = hr.Embeddings([hr.Table("w", 3, 2)])
    source.write_rows("w", [1], np.float32([[fits, -fits]]))
    np.testing.assert_allclose(source.quantize(dtype).read_rows("w", [1]), [[fits, -fits]], rtol=2**-8)
    source.write_rows("w", [1], np.float32([[past, -past]]))
    with pytest.raises(ValueError, match=f"row 1 of table 'w' .* cannot be quantized to {dtype}"):
        source.quantize(dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("rounded_already", [False, True])
def test_sixteen_bit_copies_round_to_nearest(dtype, on_disk, rounded_already, tmp_path):
    table = hr.Table("w", 40, 7, init_range=3, dtype=dtype if rounded_already else "float32")
    source = hr.nn.Embeddings([table], hr.Adam(1))
    source.write_rows("w", [3, 9], torch.randn(2, 7))
    with source.quantize(dtype, tmp_path / "copy" if on_disk else None) as emb:
        assert emb.read_only and emb.tables[0].dtype == dtype
        assert_same_bits(emb.rows("w"), source.rows("w").to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_codes_and_scales_are_saved_and_copied_apart(dtype):
    tables = [hr.Table("a", 9, 5), hr.Table("b", 7, 32)]
    source, other = (hr.nn.Embeddings(tables, seed=seed).quantize(dtype) for seed in (0, 1))
    state = source.state_dict()
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state.values())
    other.load_state_dict(state)
    for twin in other, copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        assert all((twin.export_weights(table) == source.export_weights(table)).all() for table in tables)
