"""A whole model under the parts of torch that no emulation has: Inductor, CUDA graphs, loss scaling and NCCL."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hotrow as hr
from hotrow.examples.histories import Steps
from hotrow.examples.sequence_models import HSTUBlock, Settings
from hotrow.gpu.loader import kernels

pytestmark = pytest.mark.unrouted

TABLES = [hr.Table("item", 50, 16, None, init_range=1)]


@pytest.fixture(autouse=True)
def a_real_gpu(gpu):
    if gpu.type != "cuda":
        pytest.skip("it needs a GPU")


class Model(torch.nn.Module):
    def __init__(self, make_tables, device):
        super().__init__()
        torch.manual_seed(0)
        self.tables = make_tables(TABLES, hr.SGD(0.1), device=device)
        self.norm, self.project = hr.nn.LayerNorm(16), hr.nn.Linear(16, 48, activation="silu")

    def forward(self, batch, offsets):
        q, k, v = self.project(self.norm(self.tables(batch))).unflatten(1, (3, 2, 8)).unbind(1)
        attended = hr.jagged_attention(q, k, v, offsets, causal=True).flatten(1)
        return hr.dot_interaction(hr.jagged_to_padded_dense(attended, offsets, 6)).float().square().mean()


def train(device, wrap=lambda model: model, make_tables=hr.nn.Embeddings, dtype=None):
    model = Model(make_tables, device).to(device)
    optimizers = torch.optim.SGD(model.parameters(), lr=0.1), model.tables.optimizer
    call, scaler, losses = wrap(model), torch.amp.GradScaler(device, 64, enabled=dtype is torch.float16), []
    for step in range(5):
        offsets = torch.tensor([0, step, 7, 12], device=device)
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = call(hr.Batch(torch.arange(12, device=device) * (step + 1) % 50, offsets), offsets)
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        model.zero_grad()
    return torch.tensor(losses), model.tables.read_rows("item", range(50)).cpu(), model.project.weight.detach().cpu()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_follows_the_cpu(mode):
    torch.compiler.reset()
    torch.testing.assert_close(train("cuda", lambda model: torch.compile(model, mode=mode)), train("cpu"))


def test_one_cuda_graph_holds_a_whole_model_but_its_tables():
    torch.compiler.reset()
    torch.manual_seed(0)
    block = HSTUBlock(Settings(dim=16, layers=1, heads=2, max_length=12, dropout=0.5)).cuda()
    x, items, ids = torch.randn(12, 16, device="cuda"), torch.randn(12, 16, device="cuda"), torch.arange(12).cuda()

    def loss(offsets):
        states = block(x + hr.jagged_positions(offsets, total=12)[:, None], Steps(ids, ids, ids, ids + 1, offsets))
        return hr.linear_cross_entropy(states, items, ids)

    def step(function, offsets):
        torch.compiler.cudagraph_mark_step_begin()
        out = function(torch.tensor(offsets, device="cuda"))
        return [each.detach().cpu() for each in (out, *torch.autograd.grad(out, list(block.parameters())))]

    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    assert len({step(compiled, [0, 5, 12])[0].item() for _ in range(5)}) == 5  # by dropout
    block.eval()
    for first in range(5):
        torch.testing.assert_close(step(compiled, [0, first, 12]), step(loss, [0, first, 12]), rtol=1e-4, atol=1e-5)
    with mock.patch.object(kernels, "attend", None), mock.patch.object(kernels, "attend_backward", None):
        assert step(compiled, [0, 13, 12])[0].isnan()  # a replay calls no Python of ours
    with pytest.raises(ValueError, match="an earlier call was given bad offsets"):
        step(loss, [0, 5, 12])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_follows_the_cpu(dtype):
    torch.testing.assert_close(train("cuda", dtype=dtype), train("cpu"), rtol=0, atol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_a_layer_optimized_for_inference_sees_the_optimizers_step(option):
    layer = hr.optimize(torch.nn.Sequential(torch.nn.Linear(8, 8, device="cuda")), inference=True)
    optimizer, x = torch.optim.Adam(layer.parameters(), **{option: True}), torch.ones(2, 8, device="cuda")
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    with torch.no_grad():
        before = layer(x)
        optimizer.step()
        torch.testing.assert_close(layer(x), before - 9e-3)


def test_sharded_tables_in_a_job_on_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        ours = train("cuda", torch.nn.parallel.DistributedDataParallel, hr.nn.ShardedEmbeddings)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(ours, train("cpu"))
