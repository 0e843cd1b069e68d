"""The CUDA back end's embedding tables. `hotrow.backend.embeddings` says what each function computes.

A lookup only queues work, and an update waits only for the check of its gradient. Whatever the kernels get by address
is held here until they are queued, and belongs to the current stream or was announced to it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.cpu.embeddings.update import not_finite_error
from hotrow.devices import to_host
from hotrow.gpu.device import Report, resolve
from hotrow.gpu.loader import kernels
from hotrow.gpu.queries import arrays_of, check_sortable, group_by_row
from hotrow.gpu.table_streams import announce, streams_of, upload
from hotrow.gpu.tensors import by_rows, plain
from hotrow.spec import UNPOOLED, Groups, Layout, Query, Rows

__all__ = [
    "check_gradient",
    "device_name",
    "initialize_tables",
    "lookup_into",
    "lookup_rows",
    "read_records",
    "sum_by_row",
    "table_arrays",
    "tensor_device",
    "turn",
    "update_rows",
    "weight_gradients",
    "write_rows",
]

IN_ORDER, AT_IDS, FLAG = range(3)  # `Output` in table_update.cu

tensor_device = resolve
turn = streams_of


def device_name(name: str) -> str:
    return f"cuda:{resolve(name).index or 0}"


def table_arrays(layout: Layout, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    # Each by itself, because torch.save refuses tensors of several dtypes in one storage.
    with (streams := streams_of(layout)):
        return [streams.allocate(shape, torch.uint8, "give the tables a path or cache_bytes") for shape in shapes]


def initialize_tables(layout: Layout, addressing: Array) -> None:
    with (streams := streams_of(layout)):
        on_device = torch.empty(0, device=streams.device)
        for spec, rows in zip(layout.specs, addressing, strict=True):
            kernels.initialize_table(spec, rows, on_device)


def _delivered(tensor: Tensor, like: Array) -> Array:
    return to_host(tensor) if isinstance(like, np.ndarray) else tensor


def _id_places(ids: Tensor, rows: Rows, stream: Any) -> Tensor:
    announce(stream, rows.id_places)
    return ids if rows.id_places is None else rows.id_places


def _windows(arrays: Tensor | list[Tensor]) -> tuple[Any, Tensor | None]:
    """For `windows_of` in tables.cuh, of float32 arrays whose rows are contiguous."""
    if isinstance(arrays, list):
        return np.array([(array.data_ptr(), array.stride(0)) for array in arrays], np.int64), None
    return b"", arrays


def _outputs(layout: Layout, features: Array, joined: bool, beside: Tensor) -> Any:
    if joined and features.item(1) != UNPOOLED:  # then they are all of the layout's features, or only one
        width = layout.joined_width if len(features) > 1 else layout.tables[features.item(0)].dim
        return beside.new_empty(size=(features.item(3), width), dtype=torch.float32)
    shapes = [
        (end - begin if pooling == UNPOOLED else bags, layout.tables[table].dim)
        for table, pooling, _, bags, begin, end in features.tolist()
    ]
    if joined:
        return beside.new_empty((sum(count for count, _ in shapes), shapes[0][1]), dtype=torch.float32)
    return [beside.new_empty(size=shape, dtype=torch.float32) for shape in shapes]


def _look_up(query: Query, rows: Rows, stream: Any, arrays: Any, windows: tuple[Any, Tensor | None]) -> None:
    (on_device, ids, offsets, weights), specs, partials = arrays, query.layout.specs, None
    if on_device.long_bags:
        partials = ids.new_empty(kernels.piece_floats(specs, on_device.features, ids), dtype=torch.float32)
    places = _id_places(ids, rows, stream)
    kernels.lookup(specs, rows.addressing, on_device.features, *windows, offsets, places, weights, partials)


def lookup_rows(query: Query, like: Array, joined: bool, rows: Rows) -> Array:
    with streams_of(query.layout) as stream:
        arrays = arrays_of(query, stream)
        output = _outputs(query.layout, arrays[0].features, joined, arrays[1])
        _look_up(query, rows, stream, arrays, _windows(output))
    return _delivered(output, like) if joined else [_delivered(each, like) for each in output]


def lookup_into(query: Query, out: Tensor, starts: Array, rows: Rows) -> None:
    windows = np.column_stack([out.data_ptr() + 4 * starts, query.layout.specs[query.features[:, 0], 1]])
    with streams_of(query.layout) as stream:
        _look_up(query, rows, stream, arrays_of(query, stream), (windows, out))


def _readable(gradient: Array, device: torch.device, stream: Any) -> Tensor:
    if isinstance(gradient, Tensor):
        announce(stream, gradient)
        if gradient.dtype is torch.float32 and gradient.device == device:
            return by_rows(gradient)
    return by_rows(upload(gradient, torch.float32, device))


class _RowSums:
    """A query's gradient on its way to being summed by row. It holds what the kernels reach by address."""

    __slots__ = ("_gradients", "_query", "_stream", "_windows", "ids", "offsets", "on_device", "weights", "workspace")

    def __init__(self, query: Query, gradients: Array, stream: Any) -> None:
        self._query, self._stream = query, stream
        self.on_device, self.ids, self.offsets, self.weights = arrays_of(query, stream)
        if isinstance(gradients, list):
            self._gradients: Any = [_readable(each, self.ids.device, stream) for each in gradients]
        else:
            self._gradients = _readable(gradients, self.ids.device, stream)
        self._windows = _windows(self._gradients)

    def screen(self, scale: float) -> Report:
        """One flag: whether any value is so large that the rows have to be checked."""
        report, described = Report(1, self.ids.device), (self._query.layout.specs, self.on_device.features)
        kernels.screen_gradients(*described, *self._windows, self.ids, self.weights, scale, report.address)
        return report.seal(self._stream)

    def terms(self) -> Tensor:
        """A `Term` of tables.cuh for each id."""
        terms, described = self.ids.new_empty((len(self.ids), 2)), (self._query.layout.specs, self.on_device.features)
        arrays = self.offsets, self.ids, self.weights
        kernels.locate_gradients(*described, *self._windows, *arrays, self.on_device.long_bags, terms)
        return terms

    def prepare(self, groups: Groups | None, specs: Array) -> None:
        """Makes the arguments of a `Workspace` in table_update.cu. Without `groups` it sorts the ids for itself."""
        check_sortable(ids := self.ids)
        row_ids, order = (None, None) if groups is None else groups.starts.on(self._stream)
        described = specs, self.on_device.features, ids
        memory = ids.new_empty(kernels.workspace_bytes(*described, order), dtype=torch.uint8)
        arrays = self.offsets, self.weights, self.on_device.long_bags
        kernels.prepare_update(*described, memory, order, *self._windows, *arrays)
        self.workspace = *described, memory, order, row_ids

    def check_rows(self, scale: float) -> None:
        tables = self._query.layout.tables
        report = Report(len(tables), self.ids.device)
        kernels.sum_rows(*self.workspace, report.address + 8 * np.arange(len(tables)), FLAG, scale)
        if any(refused := report.seal().read()):
            raise not_finite_error(tables, refused)


def weight_gradients(query: Query, like: Array, gradients: Array, rows: Rows) -> Array:
    with streams_of(query.layout) as stream:
        terms = (sums := _RowSums(query, gradients, stream)).terms()
        dots, places = terms.new_zeros(len(terms), dtype=torch.float32), _id_places(sums.ids, rows, stream)
        kernels.weight_gradients(query.layout.specs, rows.addressing, sums.on_device.features, places, terms, dots)
    return _delivered(dots, like)


def check_gradient(query: Query, gradients: Array, scale: float) -> None:
    with streams_of(query.layout) as stream:
        if any((sums := _RowSums(query, gradients, stream)).screen(scale).read_bytes()):
            sums.prepare(None, query.layout.specs)
            sums.check_rows(scale)


def update_rows(
    query: Query, gradients: Array, scale: float, rules: Array, steps: Array, checked: bool, rows: Rows
) -> None:
    with streams_of(query.layout) as stream:
        sums = _RowSums(query, gradients, stream)
        suspect = None if checked else sums.screen(scale)
        sums.prepare(query.groups, query.layout.specs)  # the device sorts while the host waits
        if suspect is not None and any(suspect.read_bytes()):
            sums.check_rows(scale)
        announce(stream, rows.id_places)
        if rows.admit is not None:
            rows.admit()
        kernels.update_rows(*sums.workspace, rows.addressing, rows.id_places, steps, rules, scale)


def sum_by_row(query: Query, groups: Groups, gradients: Array) -> dict[int, Tensor]:
    layout, starts = query.layout, groups.table_starts.tolist()
    with streams_of(layout) as stream:
        (sums := _RowSums(query, gradients, stream)).prepare(groups, layout.specs)
        by_table = {
            n: sums.ids.new_empty((starts[n + 1] - starts[n], layout.tables[n].dim), dtype=torch.float32)
            for n in dict.fromkeys(query.features[:, 0].tolist())
            if layout.trains[n]
        }
        outputs = np.zeros(len(layout.tables), np.int64)
        outputs[list(by_table)] = [each.data_ptr() for each in by_table.values()]
        kernels.sum_rows(*sums.workspace, outputs, IN_ORDER, 1.0)
    return by_table


def sum_at_ids(query: Query, gradients: Array, scale: float, out: Tensor) -> None:
    """For a query whose ids say at which float of `out` each row starts: puts `scale` times its gradient there."""
    specs = query.layout.specs.copy()
    specs[:, 0] = out.numel()  # the sort looks only at the bits that ids can have
    with streams_of(query.layout) as stream:
        (sums := _RowSums(query, gradients, stream)).prepare(None, specs)
        kernels.sum_rows(*sums.workspace, np.full(len(specs), out.data_ptr()), AT_IDS, scale)


def read_records(query: Query, rows: Rows) -> Array:
    layout, table = query.layout, query.features.item(0)
    with streams_of(layout) as stream:
        places = _id_places(arrays_of(query, stream)[1], rows, stream)
        records = places.new_empty((len(places), layout.record_bytes[table]), dtype=torch.uint8)
        kernels.read_records(layout.specs[table], rows.addressing[table], places, records)
    return to_host(records)


def write_rows(query: Query, values: Array, rows: Rows) -> None:
    table = query.features.item(0)
    with streams_of(query.layout) as stream:
        order = group_by_row(query, False)[2].on(stream)[1]
        places = _id_places(arrays_of(query, stream)[1], rows, stream)
        given = plain(upload(values, torch.uint8 if values.itemsize == 1 else torch.float32, order.device))
        announce(stream, values if isinstance(values, Tensor) else None)
        if rows.admit is not None:
            rows.admit()
        kernels.write_rows(query.layout.specs[table], rows.addressing[table], order, places, given)
