"""Shards on the CUDA back end, against the same sharded tables on the CPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hotrow as hr
from hotrow.cpu.sharding.owners import owners_of
from hotrow.distributed import device_messages
from hotrow.gpu import sharding
from tests.gpu import emulation, streams
from tests.sharded.ranks import Ranks
from tests.sharded.support import ADAM, HASHED, assert_alike, features_of, mixed_tables, placed


def on_device(features, device):
    return hr.Batch.from_dict(
        {name: tuple(torch.tensor(array, device=device) for array in its) for name, its in features.items()}
    )


def trained(device, placement, directory, group=None):
    tables = [*mixed_tables("mean"), hr.Table("best", 900, 2, "max", ["best"], init_range=1)]
    options = placed(placement, directory / device)
    with hr.nn.ShardedEmbeddings(tables, ADAM, device=device, group=group, **options) as emb:
        here, outputs, rank = emb.anchor.device, [], dist.get_rank()

        def batch(step):
            features = features_of(tables[:-1], step, rank, weighted=step % 2) | features_of(tables[-1:], step, rank)
            return on_device(features, here)

        for step, each in enumerate(emb.pipeline(map(batch, range(5)))):
            outputs.append(emb(each))
            assert outputs[-1].device == here
            outputs[-1].square().sum().backward()
            if step == 2:
                hr.nn.clip_grad_norm_(emb, 1)
                emb.checkpoint()
            else:
                emb.optimizer.step()
        emb.write_rows("large", torch.tensor([rank], device=here), torch.ones(1, 20, device=here))
        emb.save(directory / f"{device} copy")
        emb.restore()
        outputs.append(emb.rows("large"))
        emb.load(directory / f"{device} copy")
        assert emb.device.startswith(device) and emb.stats().locked_lines == 0
        return [output.detach().cpu() for output in outputs] + [emb.export_weights(table) for table in tables]


def compare(emulated, directory):
    """In a job on gloo, whose messages go by way of the host."""
    if emulated:
        emulation.install()
    for placement in "memory", "disk":
        assert_alike(
            trained("cuda", placement, directory / placement), trained("cpu", placement, directory / placement)
        )


def step_on_long_bags(device, group, watching=contextlib.nullcontext):
    """Each table is asked for in another way. Rank 1 has no long bags, and one step trains the weights."""
    rng, results = np.random.default_rng(dist.get_rank()), []
    tables = [
        hr.Table("spread", 5000, 6, features={"sum": "sum", "mean": "mean"}, init_range=1),
        hr.Table("whole", 100, 3, "mean", init_range=1),
        hr.Table("sequence", 4000, 5, None, init_range=1),
        hr.Table("frozen", 50, 4, trainable=False, init_range=1),
    ]
    with hr.nn.ShardedEmbeddings(tables, hr.SGD(0.01), device=device, group=group) as emb:
        offsets = np.cumsum([0, 1, 0, 2] if dist.get_rank() == 1 else [0, 600, 0, 30])
        for weighted in False, True, "trained":
            features = {}
            for table in tables:
                for name in table.poolings:
                    ids, weights = rng.integers(-1, table.rows, offsets[-1]), rng.random(offsets[-1], np.float32)
                    features[name] = (ids, offsets, weights) if weighted else (ids, offsets)
            batch = on_device(features, emb.anchor.device)
            if weighted == "trained":
                batch._weights.requires_grad_()
            with watching():
                outputs = emb.lookup_features(batch)
                outputs["sequence"] = outputs["sequence"][0]
                sum(output.sin().sum() for output in outputs.values()).backward()
                emb.optimizer.step()
            results += outputs.values()
        results.append(batch._weights.grad)
        return [each.detach().cpu() for each in results] + [emb.export_weights(table) for table in tables]


@contextlib.contextmanager
def only_sizes_reach_the_host():
    moved, forward = [], streams.Transfer.forward

    def transfer(ctx, tensor, to_cuda):
        moved.extend([] if to_cuda else [tensor])
        return forward(ctx, tensor, to_cuda)

    with mock.patch.object(streams.Transfer, "forward", staticmethod(transfer)):
        yield
    assert moved and all(not each.is_floating_point() and each.numel() < 50 for each in moved)


def compare_with_messages_on_the_device(emulated, directory):
    """Under the pretence, gloo stands in for NCCL. It takes the "device" tensors as they are."""
    expected = step_on_long_bags("cpu", None)
    with contextlib.ExitStack() as stack:
        if emulated:
            emulation.install()
            stack.enter_context(streams.pretend_cuda())
            stack.enter_context(mock.patch.object(device_messages, "uses_nccl", lambda group: True))
            group, watching = None, only_sizes_reach_the_host
        else:
            torch.cuda.set_device(dist.get_rank())
            group, watching = dist.new_group(backend="nccl"), contextlib.nullcontext
            assert device_messages.uses_nccl(group) and not device_messages.uses_nccl(None)
        found = step_on_long_bags("cuda", group, watching)
        with (
            hr.nn.ShardedEmbeddings([hr.Table("w", 99, 2)], device="cuda", group=group, cache_bytes=999) as cached,
            hr.Embeddings([hr.Table("w", 99, 2)], device="cpu") as alone,
        ):
            for batch in cached.pipeline([hr.Batch([7, 98, dist.get_rank()], [0, 1, 3])] * 2):
                assert_alike(cached(batch).cpu().numpy(), alone.lookup(batch))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)  # sines of sums of 600 rows


@pytest.fixture(scope="module")
def own_ranks(gpu):
    """Those that other tests share must not load the emulation."""
    with Ranks(2) as ranks:
        yield ranks


def test_shards_on_a_gpu_train_like_those_on_the_cpu(own_ranks, gpu, tmp_path):
    own_ranks(compare, gpu.type != "cuda", tmp_path)


def test_on_nccl_the_messages_stay_on_the_device(own_ranks, gpu, tmp_path):
    if gpu.type != "cuda" or torch.cuda.device_count() > 1:
        own_ranks(compare_with_messages_on_the_device, gpu.type != "cuda", tmp_path)
        return
    with Ranks(1) as rank:  # NCCL refuses two ranks on one GPU
        rank(compare_with_messages_on_the_device, False, tmp_path)


@pytest.mark.parametrize("ranks", [1, 3, 8, 1000])
def test_the_device_finds_the_cpus_owners(gpu, ranks):
    ids = np.random.default_rng(ranks).integers(0, HASHED * 2 - 1, 500) >> np.arange(500) % 63
    on_gpu = torch.tensor(ids, device=gpu)
    assert sharding._owners(on_gpu, torch.full_like(on_gpu, -1), ranks).tolist() == owners_of(ids, ranks).tolist()
