"""Sharded tables against TorchRec's DistributedModelParallel: two ranks of one thread each, on gloo and loopback.

hotrow passes its messages through shared memory, as it does for any ranks of one machine.

The ranks are processes of their own, which hold the tables and the ids. A timed call tells both to take some steps,
and waits for them. Each contender starts from the same tensors, so it makes its own kind of batch.
"""

import importlib.util
import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import hotrow as hr
from bench.harness import Case, Comparison, assert_close
from bench.suites.embeddings import LR, Shape

RANKS = 2
BATCHES = 16
STEPS = 4  # in a timed call, so that waking the ranks is a small part of it
SHAPES = [
    Shape(26, 200_000, 16, 2048, 1),
    Shape(26, 100_000, 64, 2048, 1, zipf=1.1),
    Shape(8, 250_000, 64, 2048, 1),
    Shape(8, 250_000, 64, 2048, 20),
    Shape(16, 100_000, 128, 512, 20, zipf=1.15),
    Shape(1, 2_000_000, 32, 4096, 20, ragged=True),
    Shape(12, 100_000, 36, 100, 5, zipf=1.05, ragged=True),
]


def _torchrec_tables(shape: Shape) -> Any:
    """With the fused optimizer, and the sharding that its planner chooses."""
    import torchrec
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    tables = [
        torchrec.EmbeddingBagConfig(shape.rows, shape.dim, f"t{t}", feature_names=[f"t{t}"])
        for t in range(shape.tables)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": LR, "eps": 1e-8})
    return torchrec.distributed.DistributedModelParallel(bags, device=torch.device("cpu"))


class Rank:
    """One rank's part of a case."""

    def __init__(self, shape: Shape) -> None:
        np.random.seed(dist.get_rank())
        self.names = [f"t{t}" for t in range(shape.tables)]
        self.inputs = [(ids, offsets, offsets.diff()) for ids, offsets in (shape.draw() for _ in range(BATCHES))]
        # The same for each table, because TorchRec orders its output's columns by rank.
        self.grad = torch.from_numpy(np.random.randn(shape.batch, shape.dim)).float().repeat(1, shape.tables)
        self.turns = itertools.cycle(range(BATCHES))
        self.ours = hr.nn.ShardedEmbeddings(
            [hr.Table(name, shape.rows, shape.dim) for name in self.names], hr.RowwiseAdagrad(LR)
        )
        self.theirs = _torchrec_tables(shape)
        weights = self.theirs.state_dict()
        for name in self.names:
            rows = torch.as_tensor(self.ours.export_weights(name))
            for shard in weights[f"embedding_bags.{name}.weight"].local_shards():
                (row, column), (height, width) = shard.metadata.shard_offsets, shard.tensor.shape
                shard.tensor.copy_(rows[row : row + height, column : column + width])

    def hotrow(self, number: int) -> torch.Tensor:
        output = self.ours(hr.Batch(*self.inputs[number][:2]))
        output.backward(self.grad)
        self.ours.optimizer.step()
        return output

    def torchrec(self, number: int) -> torch.Tensor:
        ids, offsets, lengths = self.inputs[number]
        batch = sys.modules["torchrec"].KeyedJaggedTensor(self.names, ids, lengths=lengths, offsets=offsets)
        self.pooled = self.theirs(batch).wait()
        self.pooled.values().backward(self.grad)
        return self.pooled.values()

    def steps(self, contender: str) -> None:
        for _ in range(STEPS):
            getattr(self, contender)(next(self.turns))

    def check(self, number: int) -> None:
        """The second outputs show the first updates."""
        for _ in range(2):
            ours, _ = self.hotrow(number), self.torchrec(number)
            assert_close(ours, torch.cat([self.pooled[name] for name in self.names], 1), 1e-3)


def _serve(rank: int, rendezvous: str, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # TorchRec's planner has much to say
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    while True:
        name, argument = orders.recv()
        if name == "build":
            state = None  # the last case's tables go first
            state = Rank(argument)
        else:
            getattr(state, name)(argument)
        orders.send(None)


@cache
def _ranks() -> Callable[[str, Any], None]:
    """Starts the ranks, which last as long as this process. Returns what has them all call a method."""
    context, directory = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
    pipes = [context.Pipe() for _ in range(RANKS)]
    for rank, (_, theirs) in enumerate(pipes):
        context.Process(target=_serve, args=(rank, f"{directory.name}/store", theirs), daemon=True).start()
        theirs.close()

    def order(name: str, argument: Any, kept: object = directory) -> None:
        for ours, _ in pipes:
            ours.send((name, argument))
        for ours, _ in pipes:
            ours.recv()

    return order


def step(shape: Shape) -> Case:
    order = _ranks()
    order("build", shape)
    peers = {"TorchRec": lambda _: order("steps", "torchrec")}
    return Case([None], lambda _: order("steps", "hotrow"), peers, check=partial(order, "check", 0))


COMPARISONS = []
if importlib.util.find_spec("torchrec"):
    title = f"{STEPS} steps of lookup and row-wise Adagrad on {RANKS} ranks of one thread, with this batch on each"
    COMPARISONS.append(Comparison(title, {f"sharded {shape}": partial(step, shape) for shape in SHAPES}))
