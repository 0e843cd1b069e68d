"""What the ranking example needs to run under torchrun. In a single process each of these does the plain thing.

The ranks split every batch between them, so any number of them train the same model, up to rounding.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import hotrow as hr
from hotrow.examples.click_log import Samples
from hotrow.examples.metrics import Auc


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def joined(device: str) -> Iterator[str]:
    """Joins the other ranks, if torchrun started this process. Gives this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device == "cuda":
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    yield device
    dist.destroy_process_group()


def embeddings(*arguments: Any, **options: Any) -> hr.nn.Embeddings:
    return (hr.nn.ShardedEmbeddings if count() > 1 else hr.nn.Embeddings)(*arguments, **options)


def averaging_gradients(model: torch.nn.Module) -> torch.nn.Module:
    return torch.nn.parallel.DistributedDataParallel(model) if count() > 1 else model


def batches(blocks: Iterable[Samples], size: int) -> Iterator[tuple[np.ndarray, hr.Batch, np.ndarray, int]]:
    """This rank's numeric columns, ids and labels of each batch, which may be none; and the whole batch's size."""
    own, ranks = rank(), count()
    for block in blocks:
        for start in range(0, len(block), size):
            samples = min(size, len(block) - start)
            part = block[start + samples * own // ranks : start + samples * (own + 1) // ranks]
            # Copies, or the batches that are under way would keep their whole block in memory.
            yield part.dense.copy(), hr.Batch.from_dict(part.bags), part.labels.copy(), samples


def gathered(own: Auc) -> Auc:
    """Over all ranks' samples."""
    parts, total = [own] * count(), Auc()
    if count() > 1:
        dist.all_gather_object(parts, own)
    for part in parts:
        total.add_all(part)
    return total
