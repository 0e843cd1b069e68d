"""A `state_dict` holds the model, in any placement, and pins nothing."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import hotrow as hr
from tests.store import counting
from tests.store.training import OPTIMIZER, SMALL_CACHE, TABLES, contents, train
from tests.support import WITHOUT_QUARANTINE, run_python

PLACEMENTS = ["memory", "cached", "disk"]
TABLES = (*TABLES, hr.Table("narrow", 7, 1, dtype="bfloat16"))


def make(placement, path, kind=hr.nn.Embeddings, **options):
    options |= {"cache_bytes": SMALL_CACHE} if placement != "memory" else {}
    return kind(TABLES, OPTIMIZER, path=path if placement == "disk" else None, **options)


def trained(emb, start=0, end=3):
    train(emb._embeddings, start, end)
    return emb


def through_torch(state, file):
    torch.save(state, file)
    return torch.load(file)


def through_safetensors(state, file):
    safetensors.torch.save_file(state, file)
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("target", PLACEMENTS)
@pytest.mark.parametrize("source", PLACEMENTS)
def test_it_loads_into_any_placement(tmp_path, source, target, through):
    with trained(make(source, tmp_path / "source")) as emb:
        state, expected = through(emb.state_dict(), tmp_path / "file"), contents(trained(emb, 3, 5))
    other = trained(make(target, tmp_path / "target", seed=0 if source == "memory" else 9), 7, 9)
    other.load_state_dict(state)
    assert contents(trained(other, 3, 5)) == expected


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_tables_without_a_row_and_quantized_ones(tmp_path, placement):
    emb = trained(make(placement, tmp_path / "a"))
    emb.load_state_dict(through_torch(make("disk", tmp_path / "b").state_dict(), tmp_path / "file"))
    assert contents(emb) == contents(make("memory", None))
    on_disk, in_memory = trained(emb).quantize("int4", tmp_path / "q"), make("memory", None).quantize("int4")
    in_memory.load_state_dict(through_safetensors(on_disk.state_dict(), tmp_path / "file"))
    assert contents(in_memory) == contents(on_disk)


@pytest.mark.parametrize("placement", [{}, {"cache_bytes": 500}], ids=str)
@pytest.mark.parametrize("other", [{"name": "b"}, {"seed": 1}, {"init_range": 0.5}], ids=str)
@pytest.mark.parametrize("more_tables", [0, 1])
def test_rows_that_were_never_written_keep_their_values(placement, other, more_tables):
    def first(rows, name="a", **options):
        with torch.device("meta"):
            model = torch.nn.ModuleDict({each: torch.nn.Embedding(rows, 3) for each in [name, *"z" * more_tables]})
        return hr.optimize(model, tables=hr.SGD(1), **options)[name]

    (saved := first(9, cache_bytes=500)).tables.write_rows(0, [4], torch.ones(1, 3))
    (loaded := first(9, **placement | other)).load_state_dict(saved.state_dict())
    assert torch.equal(loaded.weight.detach(), saved.weight.detach())
    if "seed" not in other:
        with pytest.raises(RuntimeError, match=r"the name 'a', init_range=0\.01 and seed=0"):
            first(2**40, cache_bytes=500, **other).load_state_dict(first(2**40, cache_bytes=500).state_dict())


def test_a_table_that_was_never_in_memory_loads_into_torchs():
    module = hr.optimize(torch.nn.Embedding(50, 3, device="meta"), tables=hr.SGD(1), cache_bytes=500)
    for id in torch.randperm(50, generator=torch.Generator().manual_seed(0)).split(5):
        module.tables.write_rows(0, id, id[:, None].expand(5, 3).float())
    (plain := torch.nn.Embedding(50, 3)).load_state_dict(module.state_dict(), strict=False)
    assert plain.weight[:, 0].tolist() == list(range(50))


def test_tied_stand_ins_share_only_their_weight(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Embedding(5, 3))
        model[1].weight = model[0].weight
        return hr.optimize(model, tables=hr.Adagrad(1))

    (model := tied())[0](torch.tensor([1])).sum().backward()
    model[0].tables.optimizer.step()
    assert len({tensor.data_ptr() for tensor in model.state_dict().values()}) == len(model.state_dict()) - 1
    safetensors.torch.save_model(model, tmp_path / "file")
    safetensors.torch.load_model(other := tied(), tmp_path / "file")
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_it_pins_nothing(tmp_path):
    with make("disk", tmp_path) as emb:
        states = [trained(emb, step, step + 1).state_dict() for step in range(20)]
        assert (emb.checkpoints(), str(tmp_path) in (maps := Path("/proc/self/maps")).read_text()) == ([], True)
        del states
        assert all("(deleted)" not in line for line in maps.read_text().splitlines() if str(tmp_path) in line)
    assert all(name.endswith(".rows") or name == "manifest" for name in os.listdir(tmp_path))


def test_it_takes_little_memory(tmp_path):
    code = """
        import sys, threading, numpy as np, torch, hotrow as hr
        from tests.support import resident_bytes
        def make(name):
            return hr.nn.Embeddings([hr.Table("t", 2**40, 1024)], path=f"{sys.argv[1]}/{name}", cache_bytes=1 << 20)
        emb, other = make("a"), make("b")
        for start in range(0, 50_000, 1000):
            emb.write_rows("t", range(start, start + 1000), np.full((1000, 1024), start, np.float32))
        before, sizes, done = resident_bytes(), [], threading.Event()
        def watch():
            while not done.wait(0.002):
                sizes.append(resident_bytes())
        threading.Thread(target=watch, daemon=True).start()
        torch.save(emb.state_dict(), f"{sys.argv[1]}/file")
        other.load_state_dict(torch.load(f"{sys.argv[1]}/file", mmap=True))
        done.set()
        print(max(sizes) - before, int(other.read_rows("t", [49_999])[0, 0]))
    """
    growth, last = map(int, run_python(tmp_path, code=code, **WITHOUT_QUARANTINE).split())
    assert (growth < 50_000 * 4096 / 3, last) == (True, 49_000)


def test_loaded_into_empty_tables_it_is_kept_on_closing(tmp_path):
    with counting.make(tmp_path, hr.nn.Embeddings) as emb:
        emb.load_state_dict(counting.step(counting.make(None, hr.nn.Embeddings), 4).state_dict())
    assert counting.count_at(tmp_path) == 4


def test_read_only_tables_take_only_the_rows_that_they_have(tmp_path):
    with counting.make(tmp_path, hr.nn.Embeddings) as emb:
        early, late = counting.step(emb).state_dict(), counting.step(emb).state_dict()
    (reader := hr.nn.Embeddings.open(tmp_path, read_only=True)).load_state_dict(late)
    with pytest.raises(RuntimeError, match="read-only, and have other rows"):
        reader.load_state_dict(early)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("t.ids", torch.tensor([-1]), "must be int64 ids"),
        ("t.ids", torch.tensor([1.0]), "must be int64 ids"),
        ("t.weight", torch.zeros(2, 4), r"shape \[1, 4\], not \[2, 4\]"),
        ("steps", "many", "must be a tensor"),
        ("other.weight", torch.zeros(1), "Unexpected"),
    ],
)
def test_an_unfit_one_is_refused(key, value, cause):
    emb = counting.step(counting.make(None, hr.nn.Embeddings))
    with pytest.raises(RuntimeError, match=cause):
        emb.load_state_dict(emb.state_dict() | {key: value})
    assert counting.count(emb) == 1


def test_one_that_names_a_checkpoint_as_0_1_0_did(tmp_path):
    with counting.make(tmp_path, hr.nn.Embeddings) as emb:
        made = counting.step(emb, 2)._embeddings._storage.pin(None)
        state = {"anchor": torch.zeros(1), "checkpoint": torch.tensor([made.id, made.token])}
        counting.step(emb, 3).load_state_dict(state)
        assert counting.count(emb) == 2
    other = counting.make(None, hr.nn.Embeddings)
    assert other.checkpoint() == made.id
    with pytest.raises(ValueError, match="other tables"):
        other.load_state_dict(state)
    assert counting.count_at(tmp_path) == 5


def saved_by_rank_0(placement, directory):
    emb = trained(make(placement, directory / "tables", hr.nn.ShardedEmbeddings))
    if dist.get_rank() == 0:
        for through in through_torch, through_safetensors:
            with pytest.raises(RuntimeError, match=r"only one rank's rows.*save\(directory\)"):
                through(
                    {key: each.detach().cpu().clone() for key, each in emb.state_dict().items()}, directory / "file"
                )
    torch.save(
        {key: tensor.as_subclass(torch.Tensor) for key, tensor in emb.state_dict().items()},
        directory / str(dist.get_rank()),
    )
    emb.save(directory / "copy")
    dist.barrier()
    own, others = (torch.load(directory / str(rank)) for rank in (dist.get_rank(), 1 - dist.get_rank()))
    expected = contents(emb)
    with pytest.raises(RuntimeError, match="are those of rank 0 of 2" if dist.get_rank() else "another rank's"):
        emb.load_state_dict(others if dist.get_rank() else own)
    trained(emb).load_state_dict(own)
    assert contents(emb) == expected


@pytest.mark.parametrize("placement", ["memory", "disk"])
def test_one_ranks_is_not_the_model_and_all_ranks_together_are(two_ranks, tmp_path, placement):
    two_ranks(saved_by_rank_0, placement, tmp_path)
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    with pytest.raises(RuntimeError, match="those of rank 0 of 2, and not of unsharded tables"):
        make("memory", None).load_state_dict(first)
    (whole := make("memory", None)).load_state_dict(first | second)
    assert contents(whole) == contents(hr.Embeddings.open(tmp_path / "copy"))
