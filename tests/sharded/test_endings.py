"""Sharded tables keep their training when every rank ends well, and looking back destroys none of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import hotrow as hr
from tests.sharded.ranks import LOOPBACK
from tests.store.counting import count, count_at, make, step


def sharded(directory, **options):
    return make(directory, hr.nn.ShardedEmbeddings, **options)


def dropped(directory, steps, failing_rank=None):
    """Returns the count at which it opened."""
    emb = sharded(directory)
    opened = count(emb)
    step(emb, steps)
    if dist.get_rank() == failing_rank:
        emb.__exit__(ZeroDivisionError, ZeroDivisionError(), None)
    return opened


def read(directory):
    with sharded(directory, read_only=True) as emb:
        emb.load_state_dict(emb.state_dict())
        return count(emb)


def test_the_last_steps_count_only_if_every_rank_ends_well(ranks, tmp_path):
    for steps, failing_rank, before, after in (5, None, 0, 5), (3, 0, 5, 5), (3, 1, 5, 5), (2, None, 5, 7):
        assert set(ranks(dropped, tmp_path, steps, failing_rank)) == {before}
        assert {count_at(tmp_path), *ranks(read, tmp_path)} == {after}


def looks_back(directory, closes):
    emb = step(sharded(directory), 2)
    early = emb.state_dict()
    step(emb, 8).load_state_dict(early)
    emb.state_dict()
    assert count(emb) == 2
    if closes:
        emb.close()


@pytest.mark.parametrize("closes", [True, False])
def test_the_later_rows_outlast_a_look_at_earlier_ones(two_ranks, tmp_path, closes):
    two_ranks(looks_back, tmp_path, closes)
    assert two_ranks(read, tmp_path) == [10, 10]


def test_a_job_that_never_closes_its_tables(tmp_path):
    code = f"""if True:
        import sys, torch.distributed as dist, hotrow as hr
        from tests.store.counting import make, step
        dist.init_process_group("gloo", "file://{tmp_path}/rendezvous", world_size=2, rank=int(sys.argv[1]))
        emb = step(make("{tmp_path}/tables", hr.nn.ShardedEmbeddings), 50)
        dist.destroy_process_group()
    """
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}}
    ranks = [subprocess.Popen([sys.executable, "-c", code, rank], **options) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert count_at(tmp_path / "tables") == 50
