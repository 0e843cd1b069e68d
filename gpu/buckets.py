"""Sequences grouped by length, so that torch's batched products take them with at most twice their rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import as_indices
from hotrow.gpu.device import empty, plain
from hotrow.gpu.jagged import gather_runs, pad_runs
from hotrow.gpu.offsets import check_on_host, on_host


def host_offsets(offsets: Tensor, total: int) -> Any:
    """A checked int64 copy. The shapes of the products depend on it, so this waits for the device."""
    starts = on_host(as_indices("offsets", offsets)).astype(np.int64)
    check_on_host([starts], total)
    return starts


class Bucket(NamedTuple):
    members: Tensor | None  # None: every sequence, in order
    bounds: Tensor  # [members, 2]
    length: int
    first_row: int  # among the padded rows of all buckets

    def pad(self, values: Tensor) -> Tensor:
        """[members, length, ...] from plain values, with zeros for padding."""
        shape = (len(self.bounds), self.length, *values.shape[1:])
        return pad_runs(values, self.bounds, self.length, empty(values, shape))

    def part_of(self, padded: Tensor) -> Tensor:
        """[members, length, ...]: its view of what `Buckets.new_padded` made."""
        shape = len(self.bounds), self.length
        return padded[self.first_row : self.first_row + shape[0] * shape[1]].unflatten(0, shape)


class Buckets:
    """Empty sequences may be in none of them."""

    def __init__(self, starts: Any, device: torch.device) -> None:
        lengths, self._total = np.diff(starts), int(starts[-1])
        single = len(lengths) * int(lengths.max(initial=0)) <= 2 * self._total
        classes = np.full(len(lengths), self._total > 0, np.int8) if single else np.frexp(lengths)[1].astype(np.int8)
        order = np.argsort(classes, kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(classes, minlength=1))[:-1])
        first_rows, spans, self._rows, done = np.zeros_like(lengths), [], 0, len(groups[0])
        for members in filter(len, groups[1:]):
            length = int(lengths[members].max())
            first_rows[members] = self._rows + length * np.arange(len(members))
            spans.append((slice(done, done + len(members)), length, self._rows))
            done, self._rows = done + len(members), self._rows + length * len(members)

        parts = [starts, first_rows, order, np.stack([starts[order], starts[order + 1]], 1).ravel()]
        sent = torch.from_numpy(np.concatenate(parts)).to(device).split([len(part) for part in parts])
        self._offsets, self._first_rows, members, bounds = sent
        self._buckets = [
            Bucket(None if single else members[span], bounds.view(-1, 2)[span], *place) for span, *place in spans
        ]

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def new_padded(self, like: Tensor, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return empty(like, (self._rows, *row_shape), dtype)

    def unpad(self, padded: Tensor) -> Tensor:
        return gather_runs(plain(padded), self._first_rows, self._offsets, self._total)
