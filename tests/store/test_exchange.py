"""Weights to and from nn.EmbeddingBag and safetensors, checked against torch and the safetensors library."""

import json

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.tables import records
from tests.store.training import SMALL_CACHE, TABLES, contents, make, train


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(records, "CHUNK_BYTES", 20_000)


@pytest.fixture(params=[None, SMALL_CACHE], ids=["arrays", "store"])
def emb(request):
    return train(make(cache_bytes=request.param), 0, 3)


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.torch")


def all_rows(emb, table):
    return emb.read_rows(table, torch.arange(table.rows))


def test_to_and_from_an_embedding_bag(emb):
    bag, ids = torch.nn.EmbeddingBag(3000, 32, mode="sum"), torch.randint(3000, (7, 3))
    for move in lambda: emb.import_weights("users", bag.weight), lambda: emb.export_weights("users", out=bag.weight):
        train(emb, 3, 4)
        move()
        torch.testing.assert_close(
            emb.lookup_features(hr.Batch.from_dict({"users": ids.tolist()}))["users"], bag(ids).detach().numpy()
        )
    assert np.array_equal(emb.export_weights("users"), bag.weight.detach())


def test_imported_tables_train_as_new_ones_do(emb):
    fresh = make()
    for table in TABLES:
        emb.import_weights(table, fresh.export_weights(table))
    assert contents(emb) == contents(fresh)


def test_weights_that_do_not_fit_are_refused(emb):
    before = contents(emb)
    with pytest.raises(ValueError, match=r"\[3000, 32\]"):
        emb.import_weights("users", np.zeros((2999, 32), np.float32))
    with pytest.raises(TypeError, match="float64"):
        emb.import_weights("users", np.zeros((3000, 32)))
    assert contents(emb) == before


def test_the_library_reads_our_files(emb, tmp_path, library):
    emb.export_safetensors(tmp_path / "file")
    tensors = library.load_file(tmp_path / "file")
    bags = torch.nn.ModuleDict({table.name: torch.nn.EmbeddingBag(table.rows, table.dim) for table in TABLES})
    bags.load_state_dict(tensors)
    assert tensors["products.weight"].dtype == torch.bfloat16
    assert all(torch.equal(bags[table.name].weight, all_rows(emb, table)) for table in TABLES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_we_read_the_librarys_files(emb, tmp_path, library, dtype):
    weights, items = torch.randn(3000, 32).to(dtype), all_rows(emb, TABLES[1])
    library.save_file({"other": torch.ones(3, dtype=torch.bool), "model.table": weights}, tmp_path / "file")
    emb.import_safetensors(tmp_path / "file", {"users": "model.table"})
    assert torch.equal(all_rows(emb, TABLES[0]), weights.float())
    assert torch.equal(all_rows(emb, TABLES[1]), items)


@pytest.mark.parametrize("written_only", [False, True])
def test_a_round_trip(emb, tmp_path, written_only):
    emb.export_safetensors(tmp_path / "file", written_only=written_only)
    other = make()
    other.import_safetensors(tmp_path / "file")
    assert all(torch.equal(all_rows(other, table), all_rows(emb, table)) for table in TABLES)


def test_hashed_tables_leave_by_their_written_rows(tmp_path, library):
    emb = make(cache_bytes=1000, tables=[hr.Table("hashed", 2**48, 3)])
    emb.write_rows("hashed", [2**47], [[1, 2, 3]])
    with pytest.raises(MemoryError, match="export_safetensors"):
        emb.export_weights("hashed")
    with pytest.raises(OSError, match="written_only"):
        emb.export_safetensors(tmp_path / "file")
    assert not list(tmp_path.iterdir())
    emb.export_safetensors(tmp_path / "file", written_only=True)
    tensors = {key: tensor.tolist() for key, tensor in library.load_file(tmp_path / "file").items()}
    assert tensors == {"hashed.weight": [[1, 2, 3]], "hashed.weight.ids": [2**47]}
    with pytest.raises(IndexError, match="outside the 9 rows"):
        make(tables=[hr.Table("hashed", 9, 3)]).import_safetensors(tmp_path / "file")


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        (None, ValueError, "no tensor 'frozen.weight'"),
        ({"shape": [3, 50]}, ValueError, "needs"),
        ({"shape": [50, 4]}, ValueError, "malformed"),
        ({"shape": "wide"}, ValueError, "malformed"),
        ({"data_offsets": [10**9, 10**9 + 600]}, ValueError, "cut short"),
        ({"dtype": "I32"}, TypeError, "is I32"),
    ],
)
def test_a_bad_file_changes_nothing(emb, tmp_path, fields, error, cause):
    file, before = tmp_path / "file", contents(emb)
    make().export_safetensors(file)
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header.pop("frozen.weight")
    text = json.dumps(header | ({"frozen.weight": entry | fields} if fields else {})).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(error, match=cause):
        emb.import_safetensors(file)
    file.write_bytes(b"not such a file")
    with pytest.raises(ValueError, match="not a safetensors file"):
        emb.import_safetensors(file)
    assert contents(emb) == before
