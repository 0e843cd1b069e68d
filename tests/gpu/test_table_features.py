"""On CUDA tensors: tables that train, lose rows and reach a replica on changing streams; search; and stand-ins."""

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.tables.storage import arrays
from tests.gpu.test_tables import cuda  # noqa: F401
from tests.support import assert_near

pytestmark = [pytest.mark.unrouted, pytest.mark.usefixtures("cuda")]

TABLES = [
    hr.Table("best", 30, 5, "max", init_range=1),
    hr.Table("sparse", 20, 3, optimizer=hr.Ftrl(0.5, l1=0.1), init_range=1),
    hr.Table("own", 25, 9, "mean", optimizer=hr.RowwiseAdagrad(0.3), init_range=1),
]


def life(device, directory):
    rng, seen, replica = np.random.default_rng(0), [], None
    emb, streams = hr.nn.Embeddings(TABLES, hr.Adam(0.1), device=device), [torch.cuda.Stream() for _ in range(2)]
    for version in range(2):
        with torch.cuda.stream(streams[0]):
            ids = {table.name: torch.tensor(rng.integers(-1, table.rows, (4, 3)), device=device) for table in TABLES}
            emb(hr.Batch.from_dict(ids)).square().sum().backward()
            emb.optimizer.step()
            emb.delete_rows("own", ids["own"][0])
        with torch.cuda.stream(streams[1]):
            emb.publish(directory, bytes([version]))
            replica = replica or hr.nn.Embeddings.follow(directory, device=device)
        with torch.cuda.stream(streams[0]):
            assert replica.refresh() == bool(version) and replica.extra == bytes([version])
            for table in TABLES:
                rows = replica.read_rows(table, every_id := torch.arange(table.rows, device=device))
                assert rows.device.type == device and torch.equal(rows, emb.read_rows(table, every_id))
                seen += [rows.cpu(), emb.contains(table, every_id).cpu().float()]
    return seen


def test_a_replica_follows_training_and_deletion(tmp_path):
    for found, expected in zip(life("cuda", tmp_path / "gpu"), life("cpu", tmp_path / "cpu"), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize(
    ("dtype", "cache_bytes"), [("float32", 999), ("bfloat16", None), ("int8", None), ("int4", None)]
)
def test_top_k_scores_the_rows_that_lookups_give(dtype, cache_bytes, monkeypatch):
    monkeypatch.setattr(arrays, "GPU_CHUNK_BYTES", 64 * 25)
    rng, ids = np.random.default_rng(0), np.arange(60)[::-1]
    emb = hr.Embeddings([hr.Table("w", 60, 6)], hr.Adagrad(1), device="cuda", cache_bytes=cache_bytes)
    # With the ends of the codes' range, and a scale for each row that is a power of two, every score is exact.
    ends, scales = [0, 15 if dtype == "int4" else 255], 2.0 ** rng.integers(0, 2, (60, 1))
    emb.write_rows("w", ids, np.float32(np.column_stack([[ends] * 60, rng.integers(0, 3, (60, 4))]) * scales - 1))
    emb = emb if dtype == "float32" else emb.quantize(dtype)
    queries, excluded = rng.integers(-2, 3, (3, 6)).astype(np.float32), [[], [59, 0, 31], range(5, 60)]
    exclude = np.concatenate(excluded).astype(np.int64), np.cumsum([0, *map(len, excluded)])
    scores, found = emb.top_k("w", torch.tensor(queries, device="cuda"), 30, exclude=exclude)
    assert scores.is_cuda and found.is_cuda
    for number, its in enumerate(queries @ emb.read_rows("w", np.arange(60)).T):
        best = sorted((-score, id) for id, score in enumerate(its.tolist()) if id not in excluded[number])
        expected = (best + [(np.inf, -1)] * 30)[:30]
        assert list(zip((-scores[number]).tolist(), found[number].tolist(), strict=True)) == expected


@pytest.mark.parametrize("bad", [-1, 9])
def test_a_stand_in_trains_and_refuses_what_torch_would(bad):
    bags = torch.nn.EmbeddingBag.from_pretrained(weight := torch.arange(18.0).view(9, 2), freeze=False, mode="sum")
    model = hr.optimize(torch.nn.Sequential(bags), tables=hr.SGD(1)).to("cuda")
    assert model(torch.tensor([[0, 8]], device="cuda")).tolist() == [(weight[0] + weight[8]).tolist()]
    optimizer = hr.nn.attach_tables(torch.optim.SGD(model.parameters()), model)
    model(ids := torch.tensor([[3, 3]], device="cuda")).sum().backward()
    optimizer.step()
    assert model(ids).tolist() == [[2 * (6 - 2), 2 * (7 - 2)]]
    with pytest.raises(IndexError, match=rf"id {bad} .*input\[1\]"):
        model(torch.tensor([[0, bad]], device="cuda"))


def test_a_quantized_copy_of_zeros_has_only_the_rows_that_were_written():
    emb = hr.Embeddings([hr.Table("w", 40, 2, init_range=0)], device="cuda", cache_bytes=999)
    emb.write_rows("w", [3], [[1, 2]])
    assert np.flatnonzero(emb.quantize("int8").contains("w", np.arange(40))).tolist() == [3]
