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
from hotrow.gpu.device import Report, by_rows, plain, resolve
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import on_host
from hotrow.gpu.queries import arrays_of, features_of, group_by_row, places_by_id
from hotrow.gpu.table_streams import announce, streams_of, upload
from hotrow.spec import UNPOOLED, Groups, Layout, Query, Rows

__all__ = [
    "check_gradient",
    "device_name",
    "initialize_tables",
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
    return on_host(tensor) if isinstance(like, np.ndarray) else tensor


def _groups(query: Query, rows: Rows) -> Groups:
    return rows.groups or Groups(*group_by_row(query, False))


def _id_places(query: Query, rows: Rows, stream: Any) -> Tensor:
    if rows.id_places is not None:
        announce(stream, rows.id_places)
        return rows.id_places
    if rows.places is None:
        return arrays_of(query, stream)[0]
    return places_by_id(query, _groups(query, rows), rows.places, False)


def _grouped(query: Query, rows: Rows, stream: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows' ids, their places, and the sorted order."""
    ids, order = _groups(query, rows).starts.on(stream)
    announce(stream, rows.places)
    return ids, ids if rows.places is None else rows.places, order


def _windows(arrays: Tensor | list[Tensor]) -> tuple[Any, Tensor | None]:
    """For `windows_of` in table_lookup.cu, of float32 arrays whose rows are contiguous."""
    if isinstance(arrays, list):
        return np.array([(array.data_ptr(), array.stride(0)) for array in arrays], np.int64), None
    return b"", arrays


def _outputs(query: Query, joined: bool, beside: Tensor) -> Any:
    features = features_of(query)
    dims = query.layout.specs[:, 1].take(features[:, 0]).tolist()
    if joined and features.item(1) != UNPOOLED:
        return beside.new_empty((features.item(3), sum(dims)), dtype=torch.float32)
    counts = [end - begin if pooling == UNPOOLED else bags for _, pooling, _, bags, begin, end in features.tolist()]
    if joined:
        return beside.new_empty((sum(counts), dims[0]), dtype=torch.float32)
    return [beside.new_empty(shape, dtype=torch.float32) for shape in zip(counts, dims, strict=True)]


def lookup_rows(query: Query, like: Array, joined: bool, rows: Rows) -> Array:
    with streams_of(query.layout) as stream:
        _, offsets, weights = arrays_of(query, stream)
        output, places = _outputs(query, joined, offsets), _id_places(query, rows, stream)
        described = query.layout.specs, rows.addressing, features_of(query)
        kernels.lookup(*described, *_windows(output), offsets, places, weights)
    return _delivered(output, like) if joined else [_delivered(each, like) for each in output]


def _terms(query: Query, gradients: Array, stream: Any) -> tuple[Tensor, Tensor | list[Tensor]]:
    """A `Term` of tables.cuh for each id, and the gradients that they point into."""
    ids, offsets, weights = arrays_of(query, stream)

    def readable(gradient: Array) -> Tensor:
        announce(stream, gradient if isinstance(gradient, Tensor) else None)
        return by_rows(upload(gradient, torch.float32, ids.device))

    held = list(map(readable, gradients)) if isinstance(gradients, list) else readable(gradients)
    terms = ids.new_empty((ids.shape[0], 2))
    described = query.layout.specs, features_of(query), *_windows(held)
    kernels.locate_gradients(*described, offsets, ids, weights, terms)
    return terms, held


def weight_gradients(query: Query, like: Array, gradients: Array, rows: Rows) -> Array:
    with streams_of(query.layout) as stream:
        terms, _held = _terms(query, gradients, stream)
        dots, places = terms.new_zeros(len(terms), dtype=torch.float32), _id_places(query, rows, stream)
        kernels.weight_gradients(query.layout.specs, rows.addressing, features_of(query), places, terms, dots)
    return _delivered(dots, like)


def _partials(query: Query, terms: Tensor) -> Tensor:
    return terms.new_empty(kernels.partial_floats(query.layout.specs, features_of(query), terms), dtype=torch.float32)


def _screen(query: Query, gradients: Tensor | list[Tensor], scale: float, stream: Any) -> Report:
    """One flag: whether any value is so large that the rows have to be checked."""
    ids, _, weights = arrays_of(query, stream)
    report, described = Report(1, ids.device), (query.layout.specs, features_of(query), *_windows(gradients))
    kernels.screen_gradients(*described, ids, weights, scale, report.address)
    return report.seal()


def _check_rows(query: Query, order: Tensor, terms: Tensor, scale: float) -> None:
    layout = query.layout
    report = Report(len(layout.tables), terms.device)
    flags = report.address + 8 * np.arange(len(layout.tables))
    kernels.sum_rows(layout.specs, flags, features_of(query), order, terms, _partials(query, terms), scale, True)
    if any(refused := report.seal().read()):
        raise not_finite_error(layout.tables, refused)


def check_gradient(query: Query, gradients: Array, scale: float) -> None:
    with streams_of(query.layout) as stream:
        terms, held = _terms(query, gradients, stream)
        if any(_screen(query, held, scale, stream).read()):
            _check_rows(query, group_by_row(query, False)[2].on(stream)[1], terms, scale)


def update_rows(
    query: Query, gradients: Array, scale: float, rules: Array, steps: Array, checked: bool, rows: Rows
) -> None:
    layout = query.layout
    with streams_of(layout) as stream:
        terms, held = _terms(query, gradients, stream)
        suspect = None if checked else _screen(query, held, scale, stream)
        ids, places, order = _grouped(query, rows, stream)  # the device sorts while the host waits
        partials = _partials(query, terms)
        if suspect is not None and any(suspect.read()):
            _check_rows(query, order, terms, scale)
        described = layout.specs, rows.addressing, features_of(query), steps, rules
        kernels.update_rows(*described, order, terms, partials, ids, places, scale)


def sum_by_row(query: Query, groups: Groups, gradients: Array) -> dict[int, Tensor]:
    layout, starts = query.layout, groups.table_starts.tolist()
    with streams_of(layout) as stream:
        _, order = groups.starts.on(stream)
        terms, _held = _terms(query, gradients, stream)
        sums = {
            table: terms.new_empty((starts[table + 1] - starts[table], layout.tables[table].dim), dtype=torch.float32)
            for table in dict.fromkeys(query.features[:, 0].tolist())
            if layout.trains[table]
        }
        outputs = np.zeros(len(layout.tables), np.int64)
        outputs[list(sums)] = [each.data_ptr() for each in sums.values()]
        kernels.sum_rows(layout.specs, outputs, features_of(query), order, terms, _partials(query, terms), 1.0, False)
    return sums


def read_records(query: Query, rows: Rows) -> Array:
    layout, table = query.layout, query.features.item(0)
    with streams_of(layout) as stream:
        places = _id_places(query, rows, stream)
        records = places.new_empty((len(places), layout.record_bytes[table]), dtype=torch.uint8)
        kernels.read_records(layout.specs[table], rows.addressing[table], places, records)
    return on_host(records)


def write_rows(query: Query, values: Array, rows: Rows) -> None:
    table = query.features.item(0)
    with streams_of(query.layout) as stream:
        _, places, order = _grouped(query, rows, stream)
        given = plain(upload(values, torch.uint8 if values.itemsize == 1 else torch.float32, order.device))
        announce(stream, values if isinstance(values, Tensor) else None)
        kernels.write_rows(query.layout.specs[table], rows.addressing[table], order, places, given)
