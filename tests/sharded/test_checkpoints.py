"""Checkpoints over all ranks, kills at each of their steps, and copies for other numbers of ranks."""

import itertools
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist

import hotrow as hr
from tests.sharded.ranks import Ranks
from tests.sharded.support import ADAM, assert_alike, mixed_tables, placed, train, train_alone, used_rows
from tests.support import assert_same_bits

PLACEMENTS = ["memory", "host store", "disk"]


def sharded(placement="disk", directory=None, **options):
    return hr.nn.ShardedEmbeddings(mixed_tables(), ADAM, **placed(placement, directory), **options)


def going_back(placement, directory):
    rows, rank = {}, dist.get_rank()
    with sharded(placement, directory) as emb:
        for step in range(4):
            train(emb, [step])
            rows[emb.checkpoint(bytes([step, rank]), keep=step == 0)] = used_rows(emb)
        assert emb.checkpoints() == [1, 3, 4]
        assert emb.restore(3) == bytes([2, rank])
        assert_same_bits(used_rows(emb), rows[3])
        train(emb, [3])
        assert_same_bits(used_rows(emb), rows[4])
        assert emb.restore(1) == bytes([0, rank])
        emb.release(1)
        assert emb.checkpoints() == [3, 4]
        assert_same_bits(used_rows(emb), rows[1])
    if placement == "disk":
        for read_only in True, False:
            with hr.nn.ShardedEmbeddings.open(directory, read_only=read_only) as emb:
                assert_same_bits(used_rows(emb), rows[4])
                assert emb.restore() == bytes([3, rank])
                assert_same_bits(used_rows(emb), rows[4])
        with hr.Embeddings.open(directory / f"rank-{rank}", read_only=True) as shard:
            assert len(shard.checkpoints()) == 3  # the two that are kept, and the head


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_all_ranks_go_back_together(ranks, placement, tmp_path):
    ranks(going_back, placement, tmp_path)


def overtaken_reader(directory):
    """The writer commits again just after the reader has read the catalog, and so releases what that named."""
    writer = hr.nn.ShardedEmbeddings(mixed_tables(), ADAM, **placed("disk", directory))
    reader = hr.nn.ShardedEmbeddings.open(directory, read_only=True, cache_bytes=1 << 14)
    catalog, steps = reader._embeddings._storage._catalog, [2, 1]

    def train_and_commit():
        train(writer, [steps.pop()])
        writer.compact()

    def ask_slowly(*arguments, ask=catalog.ask):
        ask(*arguments)
        if steps:
            train_and_commit()

    train_and_commit()
    with writer, reader, mock.patch.object(catalog, "ask", ask_slowly):
        assert reader.refresh()
        assert_same_bits(used_rows(reader), used_rows(writer))


def test_a_refresh_that_the_writer_overtakes_goes_on_to_its_next_commit(two_ranks, tmp_path):
    two_ranks(overtaken_reader, tmp_path)


def resumable_run(directory, victim=None, target=None, calls=0):
    """The victim is killed just before its `calls`-th call of `target`."""

    def kill_or_call(*arguments, **options):
        if next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **options)

    owner, name = (os, "replace") if target == "rename" else (hr.cpu, "update_rows")
    counter, original = itertools.count(1), getattr(owner, name)
    with (
        mock.patch.object(owner, name, kill_or_call if dist.get_rank() == victim else original),
        sharded("disk", directory) as emb,
    ):
        start = int(emb.restore()) if emb.checkpoints() else 0
        for step in range(start, 6, 2):
            train(emb, [step, step + 1])
            emb.checkpoint(str(step + 2).encode())
        return start, used_rows(emb)


# Rank 0 renames twice in making the tables, and twice for each commit: for its pin, and for the catalog.
KILLS = [
    (2, 0, "rename", 4, 0),  # while the tables are being made
    (2, 1, "rename", 3, 0),  # in the first checkpoint, which rank 0 has written
    (2, 1, "rename", 4, 2),  # just after that was committed
    (2, 0, "rename", 9, 2),  # when all have written the second, but before it is committed
    (3, 2, "rename", 5, 2),  # in the second, which the others have written
    (3, 1, "update", 4, 2),  # in a step, which the others have applied
]


@pytest.mark.parametrize(("count", "victim", "target", "calls", "resumed_at"), KILLS)
def test_a_killed_job_resumes_to_the_same_bits(ranks_of, tmp_path, count, victim, target, calls, resumed_at):
    _, expected = ranks_of(count)(resumable_run, tmp_path / "whole")[0]
    with Ranks(count) as doomed:
        outcomes = doomed.outcomes(resumable_run, tmp_path / "killed", victim, target, calls)
    assert outcomes.pop(victim) == (None, -signal.SIGKILL)
    assert all(fine is False and "lost another" in text for fine, text in outcomes)
    for start, rows in ranks_of(count)(resumable_run, tmp_path / "killed"):
        assert start == resumed_at
        assert_same_bits(rows, expected)


def trained_and_saved(placement, directory):
    with sharded(placement, directory / "run", seed=3) as emb:
        train(emb, range(3))
        emb.checkpoint(b"at 3 on %d" % dist.get_rank())
        train(emb, [3])
        emb.save(directory / "copy")
        return used_rows(emb)


def loaded_and_trained(placement, source, directory):
    with sharded(placement, directory) as emb:
        train(emb, [7])
        emb.load(source)
        loaded = used_rows(emb)
        train(emb, [5])
        return loaded, used_rows(emb)


@pytest.mark.parametrize(
    ("before", "after", "saved", "loaded", "source"),
    [
        (2, 3, "memory", "disk", "copy"),
        (3, 2, "disk", "memory", "copy"),
        (2, 3, "disk", "memory", "run"),
        (3, 2, "disk", "disk", "run"),
    ],
)
def test_what_some_ranks_saved_trains_on_in_others(ranks_of, tmp_path, before, after, saved, loaded, source):
    rows = ranks_of(before)(trained_and_saved, saved, tmp_path)[0]
    expected = hr.nn.Embeddings(mixed_tables(), ADAM, seed=3)
    train_alone(expected, range(4), before)
    train_alone(expected, [5], after)

    single = hr.nn.Embeddings(mixed_tables(), ADAM)
    single.load(tmp_path / source)
    assert_same_bits(used_rows(single), rows)
    train_alone(single, [5], after)
    assert_alike(used_rows(single), used_rows(expected))
    with hr.Embeddings.open(tmp_path / "copy", read_only=True) as copy:
        assert_same_bits(used_rows(copy), rows)
    for first, then in ranks_of(after)(loaded_and_trained, loaded, tmp_path / source, tmp_path / "next"):
        assert_same_bits(first, rows)
        assert_alike(then, used_rows(expected))


def moves_to_other_ranks(directory):
    with pytest.raises(ValueError, match=r"holds tables for 2 ranks.* not tables for 3 ranks.*restore_from"):
        sharded("disk", directory / "run", seed=3)
    with pytest.raises(ValueError, match="holds unsharded tables"):
        sharded("disk", directory / "copy", seed=3)
    with sharded("disk", directory / "moved") as emb:
        return emb.restore_from(directory / "run"), used_rows(emb)


def test_a_checkpoint_resumes_on_another_number_of_ranks(ranks_of, tmp_path):
    ranks_of(2)(trained_and_saved, "disk", tmp_path)
    with pytest.raises(ValueError, match="sharded over 2 ranks"):
        hr.Embeddings.open(tmp_path / "run")
    expected = hr.nn.Embeddings(mixed_tables(), ADAM, seed=3)
    train_alone(expected, range(3), 2)
    for extra, rows in ranks_of(3)(moves_to_other_ranks, tmp_path):
        assert extra == b"at 3 on 0"
        assert_alike(rows, used_rows(expected))


def opens_with(directories, error=None, message=None):
    """Each rank has a directory of its own, as on a node's own disk."""
    if error is None:
        return resumable_run(directories[dist.get_rank()])
    with pytest.raises(error, match=message):
        sharded("disk", directories[dist.get_rank()])


def test_a_missing_or_foreign_shard_is_refused_and_nothing_is_lost(two_ranks, tmp_path):
    first, second, other, new = (tmp_path / name for name in ("first", "second", "other", "new"))
    rows = two_ranks(opens_with, [first, second])[0][1]
    two_ranks(resumable_run, other)
    two_ranks(opens_with, [first, new], FileNotFoundError, "shard of the tables is missing")
    two_ranks(opens_with, [new, second], ValueError, "found no catalog")
    shutil.rmtree(other / "rank-1")
    shutil.copytree(first / "rank-0", other / "rank-1")
    two_ranks(opens_with, [first, other], ValueError, "not the shard that the catalog names")
    start, found = two_ranks(opens_with, [first, second])[1]
    assert start == 6
    assert_same_bits(found, rows)


def exports(placement, directory):
    rank = dist.get_rank()
    with sharded(placement, directory / "tables") as emb, sharded("memory", seed=1) as other:
        train(emb, range(3))
        emb.write_rows("large", [5, 100 + rank, -1], torch.full((3, 20), float(rank)))
        assert emb.read_rows("large", [5, 100, 101])[:, 0].tolist() == [0, 0, 1]
        weights = {f"{table.name}.weight": emb.export_weights(table) for table in emb.tables}
        emb.export_safetensors(directory / "all")
        emb.export_safetensors(directory / "written", written_only=True)
        np.testing.assert_equal(safetensors.numpy.load_file(directory / "all"), weights)
        written = safetensors.numpy.load_file(directory / "written")
        assert {5, 100, 101} <= set(written["large.weight.ids"].tolist())
        assert_same_bits(written["large.weight"], weights["large.weight"][written["large.weight.ids"]])
        other.import_safetensors(directory / "all")
        assert_same_bits(used_rows(other), used_rows(emb))
        other.import_weights("large", 2 * weights["large.weight"])
        assert_same_bits(other.export_weights("large"), 2 * weights["large.weight"])
        with emb.quantize("int8", directory / "int8") as quantized:
            np.testing.assert_allclose(used_rows(quantized), used_rows(emb), atol=0.006)
            with hr.nn.ShardedEmbeddings(quantized.tables) as serving:
                serving.load(directory / "int8")
                assert_same_bits(used_rows(serving), used_rows(quantized))
                serving.export_safetensors(directory / "dequantized")
                assert_same_bits(
                    safetensors.numpy.load_file(directory / "dequantized")["large.weight"],
                    quantized.export_weights("large"),
                )
        with pytest.raises(OSError):
            emb.save(directory)  # not empty
        assert_same_bits(emb.export_weights("tiny"), weights["tiny.weight"])


@pytest.mark.parametrize("placement", ["memory", "disk"])
def test_weights_go_in_and_out(ranks, placement, tmp_path):
    ranks(exports, placement, tmp_path)


def converted():
    modules = [torch.nn.EmbeddingBag.from_pretrained(torch.randn(50, 3) + rank) for rank in range(2)]
    emb = hr.nn.ShardedEmbeddings.from_torch(modules[dist.get_rank()], ADAM)
    return emb.export_weights(0), modules[0].weight.numpy()


def test_from_torch_takes_rank_0_s_weights_as_ddp_does(two_ranks):
    (first, expected), (second, _) = two_ranks(converted)
    assert_same_bits([first, second], [expected] * 2)
