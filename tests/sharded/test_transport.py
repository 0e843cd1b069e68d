"""Messages go through shared memory where they can, and through gloo otherwise, to the same effect."""

import errno
import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

import hotrow as hr
from hotrow.nn.sharded import channel, outboxes
from tests.sharded.support import ADAM, features_of, mixed_tables, train, used_rows
from tests.support import assert_same_bits


def trained(directory, trouble):
    """The rows, and how many messages gloo carried. The last rank has the trouble."""
    trouble = trouble if dist.get_rank() == dist.get_world_size() - 1 else None
    if trouble == "another machine":
        (directory := directory / "elsewhere").mkdir()
    with mock.patch.object(outboxes, "DIRECTORY", str(directory)):
        emb = hr.nn.ShardedEmbeddings(mixed_tables(), ADAM, group=dist.new_group())
    full = OSError(errno.ENOSPC, "full") if trouble == "no room" else os.posix_fallocate
    with (
        mock.patch("os.posix_fallocate", side_effect=full),
        mock.patch.object(channel.Line, "_through_gloo", autospec=True, side_effect=channel.Line._through_gloo) as gloo,
    ):
        for step in range(4):
            time.sleep(0.02 * (trouble == "late"))
            emb.prefetch(hr.Batch.from_dict(features_of(emb.tables, step, dist.get_rank())))
            train(emb, [step])
    return used_rows(emb), sum(bool(call.args[3][0]) for call in gloo.call_args_list)


@pytest.mark.parametrize("trouble", ["another machine", "no room", "late"])
def test_every_way_gives_the_same_bits(ranks, trouble, tmp_path):
    for (expected, usually), (rows, carried) in zip(
        ranks(trained, tmp_path, None), ranks(trained, tmp_path, trouble), strict=True
    ):
        assert_same_bits(rows, expected)
        assert usually == 0 and (carried == 0) == (trouble == "late")
    assert not list(tmp_path.rglob("hotrow-*"))
