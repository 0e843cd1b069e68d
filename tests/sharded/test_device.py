"""Shards on the CUDA back end, against the same sharded tables on the CPU."""

import pytest
import torch
import torch.distributed as dist

import hotrow as hr
from tests.gpu import emulation
from tests.sharded.ranks import Ranks
from tests.sharded.support import ADAM, assert_alike, features_of, mixed_tables, placed


def trained(device, placement, directory):
    tables = mixed_tables("mean")
    with hr.nn.ShardedEmbeddings(tables, ADAM, device=device, **placed(placement, directory / device)) as emb:
        here, outputs = emb.anchor.device, []

        def batch(step):
            features = features_of(tables, step, dist.get_rank(), weighted=step % 2).items()
            return hr.Batch.from_dict(
                {name: tuple(torch.from_numpy(a).to(here) for a in its) for name, its in features}
            )

        for step, each in enumerate(emb.pipeline(map(batch, range(5)))):
            outputs.append(emb(each))
            assert outputs[-1].device == here
            outputs[-1].square().sum().backward()
            if step == 2:
                hr.nn.clip_grad_norm_(emb, 1)
                emb.checkpoint()
            else:
                emb.optimizer.step()
        emb.write_rows("large", torch.tensor([dist.get_rank()], device=here), torch.ones(1, 20, device=here))
        emb.save(directory / f"{device} copy")
        emb.restore()
        outputs.append(emb.rows("large"))
        emb.load(directory / f"{device} copy")
        assert emb.device.startswith(device) and emb.stats().locked_lines == 0
        return [output.detach().cpu() for output in outputs] + [emb.export_weights(table) for table in tables]


def compare(emulated, directory):
    if emulated:
        emulation.install()
    for placement in "memory", "disk":
        assert_alike(
            trained("cuda", placement, directory / placement), trained("cpu", placement, directory / placement)
        )


@pytest.mark.usefixtures("gpu")
def test_shards_on_a_gpu_train_like_those_on_the_cpu(request, tmp_path):
    with Ranks(2) as ranks:
        ranks(compare, request.config.getoption("backend") != "cuda", tmp_path)
