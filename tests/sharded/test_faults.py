"""Whatever goes wrong on one rank is raised on all, and leaves the tables usable."""

import contextlib
import copy
import errno
import gc
import os
import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hotrow as hr
from hotrow.store import Store
from hotrow.store.directory import Directory
from tests.sharded.support import ADAM, assert_alike, features_of, mixed_tables, train, train_alone, used_rows
from tests.store import counting
from tests.store.support import failing_files
from tests.support import assert_same_bits

TABLE = hr.Table("items", 100, 4)


def bad_arguments():
    emb, at_fault = hr.nn.ShardedEmbeddings([TABLE], ADAM), dist.get_rank() == 1
    before, ones = emb.export_weights("items"), torch.ones(2, 4)

    def batch(id):
        return hr.Batch([3, id if at_fault else 5], [0, 1, 2])

    where = "" if at_fault else "on rank 1: "
    ids = [1, 100 if at_fault else 2]
    for call in (
        lambda: emb(batch(100)),
        lambda: emb.lookup_features(batch(100)),
        lambda: emb.update(batch(100), ones),
        lambda: emb.read_rows("items", ids),
        lambda: emb.rows("items", ids),
        lambda: emb.write_rows("items", ids, ones),
    ):
        with pytest.raises(IndexError, match=f"^{where}id 100 is out of range for table 'items'"):
            call()
    seen = []
    with pytest.raises(IndexError, match="id -2 is out of range"):
        for each in emb.pipeline([batch(1), batch(2), batch(-2), batch(4)]):
            seen.append(emb(each))
    assert len(seen) == 2
    with pytest.raises(TypeError, match=r"expected a hotrow\.Batch"):
        emb(None if at_fault else batch(0))
    with pytest.raises(ValueError, match="grad must have the shape"):
        emb.update(batch(0), ones[at_fault:])
    with pytest.raises(TypeError, match="extra must be bytes"):
        emb.checkpoint("text" if at_fault else b"")
    with pytest.raises(ValueError, match="weights must have the shape"):
        emb.import_weights("items", torch.ones(100 - at_fault, 4))
    with pytest.raises(ValueError, match="out must have the shape"):
        emb.export_weights("items", torch.ones(100 - at_fault, 4))
    with pytest.raises(ValueError, match="'itms'"):
        emb.export_weights("itms" if at_fault else "items")
    with pytest.raises(ValueError, match="no checkpoint"):
        emb.restore()
    with pytest.raises(FileNotFoundError):
        emb.load("no such directory")
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(emb)
    good = batch(0)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError, match="as a constant"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.jit.trace(lambda x: x + emb(good), ones)
    emb(batch(0)).sum().backward()
    emb.optimizer.param_groups[0]["lr"] = -1 if at_fault else 1
    with pytest.raises(ValueError, match="lr must be at least 0"):
        emb.optimizer.step()
    assert_same_bits(emb.export_weights("items"), before)


def test_one_rank_s_bad_argument_raises_on_all_and_changes_nothing(ranks):
    ranks(bad_arguments)


def tolerated_ids():
    emb = hr.nn.ShardedEmbeddings([TABLE], ADAM, bounds_check="warning")
    with pytest.warns(RuntimeWarning, match="count as -1") if dist.get_rank() else nullcontext():
        output = emb(hr.Batch([3, 1000 if dist.get_rank() else -1], [0, 2]))
    assert_same_bits(output, emb.read_rows("items", [3]))


def test_a_bad_id_may_count_as_no_item(two_ranks):
    two_ranks(tolerated_ids)


def different_programs(directory):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in their tables, seed"):
        hr.nn.ShardedEmbeddings([hr.Table("t", 10 + rank, 4)], ADAM, seed=rank, path=directory / "unmade")
    assert not (directory / "unmade").exists()
    with pytest.raises(ValueError, match="differ in their use of a cache"):
        hr.nn.ShardedEmbeddings([TABLE], ADAM, cache_bytes=1 << 20 if rank else None)
    with pytest.raises(ValueError, match="sharding must be"):
        hr.nn.ShardedEmbeddings([TABLE], ADAM, sharding="columns" if rank else "auto")
    with pytest.raises(ValueError, match="bounds_check must be"):
        hr.nn.ShardedEmbeddings([TABLE], ADAM, bounds_check="no" if rank else "fatal", path=directory / "retried")
    hr.nn.ShardedEmbeddings([TABLE], ADAM, path=directory / "retried").close()

    embs, batch = [hr.nn.ShardedEmbeddings([TABLE], ADAM) for _ in range(2)], hr.Batch([1], [0, 1])
    with pytest.raises(RuntimeError, match=r"rank 0 is in a lookup .* while rank 1 is in optimizer\.step"):
        embs[0].optimizer.step() if rank else embs[0](batch)
    with pytest.raises(RuntimeError, match="in the same order"):
        embs[rank % 2](batch)
    assert_same_bits(embs[0](batch), embs[1](batch))

    emb = hr.nn.ShardedEmbeddings([TABLE, hr.Table("other", 100, 4)], ADAM)
    with pytest.raises(RuntimeError, match=r"export_weights\(0\).*export_weights\(1\)"):
        emb.export_weights(rank % 2)
    with pytest.raises(RuntimeError, match=r"import_weights\(0\).*import_weights\(1\)"):
        emb.import_weights(rank % 2, torch.ones(100, 4))
    with pytest.raises(RuntimeError, match=r"publish\(\) of float16 rows.*publish\(\) of bfloat16 rows"):
        emb.publish(directory / "place", dtype="bfloat16" if rank else "float16")


def test_ranks_that_differ_are_told_so(ranks, tmp_path):
    ranks(different_programs, tmp_path)


def failing_disk(directory):
    tables, rank = mixed_tables(), dist.get_rank()
    with hr.nn.ShardedEmbeddings(tables, ADAM, path=directory, cache_bytes=1 << 14) as emb:
        train(emb, range(3))
        first = emb.checkpoint()
        emb.restore()  # empties the cache
        with failing_files(directory / "rank-1") if rank == 1 else nullcontext():
            batch = hr.Batch.from_dict(features_of(tables, 0, 0))
            for prefetch in False, True:
                with pytest.raises(OSError, match="rank-1"):
                    emb.prefetch(batch) if prefetch else None
                    emb(batch)
        train(emb, range(3, 6))
        rename = mock.Mock(side_effect=OSError(errno.EIO, "the disk failed")) if rank == 1 else os.replace
        with mock.patch.object(os, "replace", rename), pytest.raises(OSError) as raised:
            emb.checkpoint()
        assert (raised.value.errno, emb.checkpoints()) == (errno.EIO, [first])
        emb.restore(emb.checkpoint())
        single = hr.nn.Embeddings(tables, ADAM)
        train_alone(single, range(6), dist.get_world_size())
        assert_alike(used_rows(emb), used_rows(single))


def test_one_rank_s_disk_fault_raises_on_all_and_can_be_retried(two_ranks, tmp_path):
    two_ranks(failing_disk, tmp_path)


def waits_for_a_silent_rank():
    emb = hr.nn.ShardedEmbeddings([TABLE], ADAM, group=dist.new_group(timeout=timedelta(seconds=1)))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"lost another.*Timed out waiting 1000ms"):
            emb(hr.Batch([1], [0, 1]))
    dist.barrier()


def test_a_silent_rank_ends_the_wait_at_the_group_s_timeout(two_ranks):
    two_ranks(waits_for_a_silent_rank)


def unsharded_inside_ddp():
    emb, batch = hr.nn.Embeddings([TABLE], ADAM), hr.Batch(np.array([1]), np.array([0, 1]))
    ddp = DistributedDataParallel(torch.nn.Sequential(emb, torch.nn.Linear(4, 1)))
    with torch.no_grad():
        ddp(batch)
    with pytest.raises(RuntimeError, match=r"drift apart; use hr\.nn\.ShardedEmbeddings"):
        ddp(batch)
    emb.requires_grad_(False)
    DistributedDataParallel(ddp.module)(batch).sum().backward()


def test_training_unsharded_tables_inside_ddp_raises(two_ranks):
    two_ranks(unsharded_inside_ddp)


def unsharded_beside_ddp():
    batch = hr.Batch([1], [0, 1])
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for _ in range(2):  # a wrapper from before the tables' first lookup, and one from after
        head, emb = DistributedDataParallel(torch.nn.Linear(4, 1)), hr.nn.Embeddings([TABLE], ADAM)
        before = emb.export_weights("items")
        with pytest.raises(RuntimeError, match="drift apart"):
            head(emb(batch)).sum().backward()
        emb.optimizer.step()
        assert_same_bits(emb.export_weights("items"), before)

    head, own = DistributedDataParallel(torch.nn.Linear(4, 1)), hr.nn.ShardedEmbeddings([TABLE], ADAM, group=alone)
    head(own(batch)).sum().backward()
    emb(batch).sum().backward()  # a backward pass of their own is the rank's own business
    for tables in emb, own:
        tables.optimizer.step()
        assert (tables.export_weights("items") != before).any()


def test_training_unsharded_tables_beside_ddp_raises(two_ranks):
    two_ranks(unsharded_beside_ddp)


def unsharded_after_ddp():
    batch, head, emb = hr.Batch([1], [0, 1]), torch.nn.Linear(4, 1), hr.nn.Embeddings([TABLE], ADAM)
    wrapper, before = DistributedDataParallel(head), emb.export_weights("items")
    wrapper(torch.ones(1, 4)).sum().backward()
    emb(batch)
    del wrapper
    gc.collect()
    head(emb(batch)).sum().backward()
    emb.optimizer.step()
    assert (emb.export_weights("items") != before).any()


def test_unsharded_tables_train_with_a_model_whose_wrapper_is_gone(two_ranks):
    two_ranks(unsharded_after_ddp)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        hr.nn.ShardedEmbeddings([TABLE], ADAM)


def restored_on_one_rank(directory):
    emb = counting.step(counting.make(directory, hr.nn.ShardedEmbeddings), 2)
    emb.checkpoint(b"extra")
    counting.step(emb, 3)
    fault = mock.patch.object(Directory, "open_extra", side_effect=OSError(errno.EIO, "Input/output error"))
    with fault if dist.get_rank() else contextlib.nullcontext(), pytest.raises(OSError, match="Input/output"):
        emb.restore()
    for call in emb.checkpoint, emb.close, lambda: counting.count(emb), lambda: emb.save(directory / "copy"):
        with pytest.raises(RuntimeError, match="only some ranks"):
            call()
    emb.restore()
    counting.step(emb).close()


def test_rows_from_different_steps_are_never_committed_together(two_ranks, tmp_path):
    two_ranks(restored_on_one_rank, tmp_path)
    assert counting.count_at(tmp_path) == 3


def interrupted_in_a_step(directory, closes):
    emb = counting.step(counting.make(directory, hr.nn.ShardedEmbeddings), 2)
    emb.checkpoint()
    signal = mock.patch.object(hr.cpu, "update_rows", side_effect=SystemExit)
    with signal if dist.get_rank() else contextlib.nullcontext(), contextlib.suppress(SystemExit):
        counting.step(emb)
    if closes:
        with pytest.raises(RuntimeError, match="interrupted on only some ranks"):
            emb.close()


@pytest.mark.parametrize("closes", [False, True])
def test_a_step_that_only_some_ranks_finished_is_not_kept(two_ranks, tmp_path, closes):
    two_ranks(interrupted_in_a_step, tmp_path, closes)
    marks = [Store.open(tmp_path / f"rank-{rank}", read_only=True).state.get("ended") for rank in (0, 1)]
    assert (marks[0] is not None, marks[1], counting.count_at(tmp_path)) == (True, None, 2)
