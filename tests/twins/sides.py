"""One model in several forms: with torch's own bags, with `hr.optimize`'s stand-ins, and with `hr.nn.Embeddings`.

The tables train by plain SGD, where a sparse step and a dense one agree. With several ranks all take the same batches.
"""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn

import hotrow as hr

NAMES, ROWS, DIM, TABLE_LR = ("user", "item"), 12, 3, 0.1


class Bags(nn.ModuleDict):
    def forward(self, ids):
        return torch.cat([bag(its) for bag, its in zip(self.values(), ids, strict=True)], 1)


class OfBatch(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids):
        return self.tables(hr.Batch.from_dict(dict(zip(NAMES, ids, strict=True))))


def ids_at(step):
    return torch.randint(ROWS, (2, 4, 2), generator=torch.Generator().manual_seed(step))


def loss_at(model, step):
    return (model[1](model[0](ids_at(step)).to(model[1].weight.dtype)) - 1).float().square().mean()


def train(model, optimizer, steps=range(3), between=lambda: None):
    for step in steps:
        loss_at(model, step).backward()
        between()
        optimizer.step()
        optimizer.zero_grad()


class Torch:
    def model(self, seed=0):
        torch.manual_seed(seed)
        bags = Bags(zip(NAMES, (nn.EmbeddingBag(ROWS, DIM, mode=mode) for mode in ("sum", "mean")), strict=True))
        return nn.Sequential(bags, nn.Linear(2 * DIM, 1))

    def optimizer(self, model, kind=torch.optim.SGD, **options):
        """Of one kind with the tables' rule, so only SGD can have them both."""
        groups = [{"params": model[1].parameters()}, {"params": model[0].parameters(), "lr": TABLE_LR}]
        if kind is torch.optim.SGD:
            return kind(groups, lr=0.05, **options)
        optimizer, tables = kind(groups[:1], lr=0.05, **options), torch.optim.SGD(**groups[1])
        optimizer.register_step_pre_hook(lambda *_: tables.step())
        optimizer.register_step_post_hook(lambda *_: tables.zero_grad())
        return optimizer

    def start(self, *arguments, **options):
        return (model := self.model()), self.optimizer(model, *arguments, **options)

    def rows(self, model):
        return [model[0][name].weight.detach().float() for name in NAMES]

    def saved(self, value):
        """After the way to a file and back."""
        return copy.deepcopy(value)


class Ours(Torch):
    def __init__(self, form, placement, directory):
        self.form, self.placement, self.directory, self._numbers = form, placement, directory, itertools.count()

    def model(self, seed=0):
        model, options = super().model(seed), {} if self.placement == "memory" else {"cache_bytes": 400}
        options |= {"path": self.directory / str(next(self._numbers))} if self.placement == "disk" else {}
        if self.form == "stand-ins":
            return hr.optimize(model, tables=hr.SGD(TABLE_LR), **options)
        kind = hr.nn.ShardedEmbeddings if dist.is_initialized() else hr.nn.Embeddings
        model[0] = OfBatch(kind.from_torch(model[0], hr.SGD(TABLE_LR), **options))
        return model

    def optimizer(self, model, kind=torch.optim.SGD, **options):
        return hr.nn.attach_tables(kind(model.parameters(), lr=0.05, **options), model)

    def rows(self, model):
        (tables,) = hr.nn.tables_of(model)
        return [torch.from_numpy(tables.export_weights(number)) for number in range(2)]

    def saved(self, value):
        if dist.is_initialized():
            return super().saved(value)
        torch.save(value, file := self.directory / "saved.pt")
        return torch.load(file)
