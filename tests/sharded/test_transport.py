"""Messages go through shared memory where they can, and through gloo otherwise, to the same effect."""

import errno
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import hotrow as hr
from hotrow.distributed import outboxes, transport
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
        mock.patch.object(
            transport.Transport, "_through_gloo", autospec=True, side_effect=transport.Transport._through_gloo
        ) as gloo,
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


def swap(line, size):
    received, sizes = np.empty(2 * size, np.uint8), [size] * 2
    line.swap(received, np.repeat(np.uint8([line.rank, 2 + line.rank]), size), sizes, sizes)
    return received


def new_line(directory):
    with mock.patch.object(outboxes, "DIRECTORY", str(directory)):
        return transport.Transports(dist.new_group()).caller


def out_of_step(directory):
    """As after Ctrl-C on one rank between a meeting and its messages."""
    line = new_line(directory)
    with pytest.raises(RuntimeError, match="missed a collective call"):
        swap(line, 24 if line.rank else 1000)


def test_a_message_of_another_call_is_not_taken_for_data(two_ranks, tmp_path):
    two_ranks(out_of_step, tmp_path)


def in_little_space(directory, space):
    with mock.patch("os.fstatvfs", return_value=mock.Mock(f_blocks=space // 4096, f_frsize=4096)):
        line = new_line(directory)
    for size in np.repeat([space // 128, space // 8], 2).tolist():
        assert (swap(line, size) == np.repeat([2 * line.rank, 2 * line.rank + 1], size)).all()
    return os.fstat(line._outboxes._fd).st_blocks * 512


def test_most_of_a_small_dev_shm_is_left_to_others(two_ranks, tmp_path):
    space = 4 << 20
    assert space // 16 <= sum(two_ranks(in_little_space, tmp_path, space)) <= space // 8
