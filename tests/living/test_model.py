"""Admission, expiry and deletion against dictionaries, in every placement that has them."""

import io
from functools import partial

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.living.model import IDS, OPTIMIZER, TABLES, Model, assert_agree, play


@pytest.mark.parametrize(("seed", "cache_bytes"), [(0, 0), (1, 3000), (2, 3000), (3, 1 << 20)])
def test_random_programs(tmp_path, seed, cache_bytes):
    path = tmp_path if seed != 2 else None
    make = partial(hr.nn.Embeddings, TABLES, OPTIMIZER, path=path, cache_bytes=cache_bytes)
    emb, model = play(make, Model(), seed, 150, path is not None)
    assert model.rows and model.counts and model.time > 6
    emb.close()


def test_the_bits_depend_on_neither_the_cache_nor_the_threads():
    def final_state(cache_bytes, threads, depth):
        hr.set_num_threads(threads)
        table = hr.Table("t", 2**48, 4, admit_after=2, max_waiting=8000, expire_after=5, max_rows=3000)
        emb, rng = hr.nn.Embeddings([table], OPTIMIZER, cache_bytes=cache_bytes), np.random.default_rng(0)
        batches = [hr.Batch.from_dict({"t": rng.zipf(1.1, 20_000) % 2**48}) for _ in range(12)]
        for time, batch in enumerate(emb.pipeline(batches, depth=depth)):
            emb.update(batch, emb(batch).detach() - 1)
            assert emb.stats().waiting["t"] < 8000 + 4 * 20_000
            emb.advance(time // 2)
        state = {key: value.tolist() for key, value in emb.state_dict().items()}
        rows = zip(*(state.pop(f"t.{key}") for key in ("ids", "weight", "optimizer_state", "times")), strict=True)
        return sorted(rows), state, emb.stats().expired["t"], emb.stats().admitted["t"]

    rows, _, expired, admitted = first = final_state(1 << 22, 1, 0)
    assert len(rows) == 3000 == admitted - expired
    assert final_state(50_000, 3, 3) == final_state(0, 2, 1) == first


@pytest.mark.parametrize("way", ["copy", "state_dict"])
def test_counts_and_ages_travel(tmp_path, way):
    make = partial(hr.nn.Embeddings, TABLES, OPTIMIZER, cache_bytes=3000)
    (emb, model), other = play(make, Model(), 7, 40, False), play(make, Model(), 8, 20, False)[0]
    if way == "copy":
        emb.save(tmp_path)
        other.load(tmp_path)
    else:
        torch.save(emb.state_dict(), file := io.BytesIO())
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_agree(other, model)
    play(lambda: other, model, 9, 40, False)


def test_copies_for_serving_read_zeros_where_ids_were_not_admitted(tmp_path):
    emb = hr.nn.Embeddings([hr.Table("t", 9, 2, admit_after=2, dtype="bfloat16")], hr.SGD(0), cache_bytes=999)
    emb.update(hr.Batch.from_dict({"t": [1, 1, 2]}), np.ones((3, 2), np.float32))
    expected = emb.export_weights("t")
    assert expected.any(1).tolist() == [id == 1 for id in range(9)]
    emb.save(tmp_path / "copy")
    arrays = [hr.nn.Embeddings([hr.Table("t", 9, 2, dtype="bfloat16")]) for _ in range(2)]
    arrays[0].load(tmp_path / "copy")
    arrays[1].load_state_dict(emb.state_dict())
    for copy in *arrays, emb.quantize("bfloat16"), emb.quantize("bfloat16", tmp_path / "quantized"):
        np.testing.assert_allclose(copy.export_weights("t"), expected, rtol=0)


def go_on(path, earlier, model, seed):
    make = partial(hr.nn.ShardedEmbeddings, TABLES, OPTIMIZER, path=path, cache_bytes=3000)
    if earlier:
        with make() as emb:
            emb.restore_from(earlier)
            assert_agree(emb, model)
    emb, model = play(make, model, seed, 50, True)
    emb.checkpoint()
    emb.close()
    return model


def test_sharded_tables_resume_on_other_ranks_with_their_counts_and_ages(tmp_path, ranks_of):
    model = ranks_of(2)(go_on, tmp_path / "two", None, Model(), 11)[0]
    model = ranks_of(3)(go_on, tmp_path / "three", tmp_path / "two", model, 12)[0]
    emb = hr.nn.Embeddings(TABLES, OPTIMIZER, cache_bytes=3000)
    emb.restore_from(tmp_path / "three")
    assert model.counts and emb.contains("both", IDS).any()
    play(lambda: emb, model, 13, 30, False)
