"""The part of `Embeddings` that trades weights with plain arrays, `nn.EmbeddingBag` and safetensors files.

Everything goes a chunk of rows at a time, so neither side has to fit in memory.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hotrow.arrays import Array, check_float, check_has_values, check_mapping, is_tensor
from hotrow.cpu.runtime.pool import require_room
from hotrow.embeddings import copies, safetensors
from hotrow.embeddings.cached import CachedPlacement
from hotrow.embeddings.kinds import beside, to_host
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.placement import Standing
from hotrow.embeddings.progress import Progress
from hotrow.embeddings.records import Chunk, decode, encode, row_ranges
from hotrow.embeddings.table import QUANTIZED_DTYPES, Table
from hotrow.store.store import Ids, Records

Path = str | os.PathLike[str]


def _check_writable(name: str, array: Array) -> None:
    strides = array.stride() if is_tensor(array) else array.strides
    if any(length > 1 and not stride for length, stride in zip(array.shape, strides, strict=True)):
        raise ValueError(f"{name} is broadcast, so it cannot hold different values")
    if not is_tensor(array) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


class Exchange:
    _layout: Layout
    _placement: MemoryPlacement | CachedPlacement
    read_only: bool

    if TYPE_CHECKING:

        def read_rows(self, table: str | int | Table, ids: Any) -> Array: ...
        def write_rows(self, table: str | int | Table, ids: Any, values: Any) -> None: ...
        def _refuse_if_read_only(self) -> None: ...
        def _read_records(self, table: int, ids: Ids) -> Records: ...
        def _write_records(self, table: int, ids: Ids, records: Records) -> None: ...

    def export_weights(self, table: str | int | Table, out: Array = None) -> Array:
        """All of a table's rows, as a new float32 array or in `out`, which may be an `nn.EmbeddingBag`'s weight."""
        number = self._layout.table_number(table)
        described = self._layout.tables[number]
        if out is None:
            advice = "export_safetensors streams, and with written_only=True leaves out the rows never written"
            require_room(described.rows * described.dim * 4, f"table {described.name!r}", advice)
            out = np.empty((described.rows, described.dim), np.float32)
        target = self._checked_weights("out", number, out)
        _check_writable("out", target)
        with self._placement.writing(), Progress(f"exporting {described.name}", target.nbytes) as progress:
            for start, end in row_ranges(self._layout, number):
                rows = self.read_rows(number, np.arange(start, end))
                target[start:end] = beside(rows, target)
                progress.done += target[start:end].nbytes
        return out

    def import_weights(self, table: str | int | Table, weights: Array) -> None:
        """Sets all of a table's rows, say from an `nn.EmbeddingBag`'s weight, and starts its optimizer afresh."""
        self._require_writable()
        number = self._layout.table_number(table)
        weights = self._checked_weights("weights", number, weights)
        with (
            self._placement.writing(),
            Progress(f"importing {self._layout.tables[number].name}", weights.nbytes) as bar,
        ):
            for start, end in row_ranges(self._layout, number):
                rows = weights[start:end]
                self._set_afresh(number, np.arange(start, end), to_host(rows.float()) if is_tensor(rows) else rows)
                bar.done += rows.nbytes
            self._placement.steps[number] = 0

    def export_safetensors(
        self, file: Path, names: Mapping[str, str] | None = None, *, written_only: bool = False
    ) -> None:
        """Writes each table's weights as the tensor "<table>.weight", or those in `names` under the keys given there.

        With `written_only`, rows that a store never had to write are left out, and the tensor "<key>.ids" says which
        the others are. That is the way out for hashed tables.
        """
        keys, tables = self._tensor_keys(names), self._layout.tables
        dtypes = {
            number: "float32" if tables[number].dtype in QUANTIZED_DTYPES else tables[number].dtype for number in keys
        }
        with self._placement.writing():
            counts = self._row_counts() if written_only else [table.rows for table in tables]
            shapes = {key: (dtypes[number], [counts[number], tables[number].dim]) for number, key in keys.items()}
            if written_only:
                shapes |= {f"{key}.ids": ("int64", [counts[number]]) for number, key in keys.items()}
            chunks = self._chunks() if written_only else self._dense_chunks(list(keys))
            with safetensors.writing(file, shapes) as writer, Progress(f"exporting to {file}", writer.size) as progress:
                for number, ids, records in chunks:
                    if number in keys:
                        progress.done += writer.append(keys[number], self._weights_of(number, ids, records))
                        progress.done += writer.append(f"{keys[number]}.ids", ids) if written_only else 0

    def import_safetensors(self, file: Path, names: Mapping[str, str] | None = None) -> None:
        """The reverse of `export_safetensors`. Its rows start their optimizer afresh; other tensors are ignored."""
        self._require_writable()
        keys, layout = self._tensor_keys(names), self._layout
        with safetensors.reading(file) as reader:
            sources = {number: self._checked_source(reader, number, key) for number, key in keys.items()}
            total = sum(math.prod(reader.shape(key)) * 4 for key in keys.values())
            with self._placement.writing(), Progress(f"importing {file}", total) as progress:
                for number, key in keys.items():
                    for start, end in row_ranges(layout, number, reader.shape(key)[0]):
                        rows = reader.rows(key, start, end)
                        self._set_afresh(number, sources[number](start, end), rows)
                        progress.done += rows.nbytes
                    if reader.shape(key)[0] == layout.tables[number].rows:
                        self._placement.steps[number] = 0

    def _require_writable(self) -> None:
        self._refuse_if_read_only()
        if isinstance(self._placement, CachedPlacement):
            self._placement.store.log.check_usable(True)

    def _row_counts(self) -> list[int]:
        """How many rows of each table `_chunks` gives. Both need the placement's `writing`."""
        if isinstance(self._placement, MemoryPlacement):
            return [table.rows for table in self._layout.tables]
        stranded = self._placement.stranded_rows()
        return stranded.counts() if stranded else self._placement.store.row_counts()

    def _chunks(self) -> Iterator[Chunk]:
        """Every row that may differ from its initial value, once."""
        if isinstance(self._placement, MemoryPlacement):
            return copies.memory_chunks(self._layout, self._placement)
        return (self._placement.stranded_rows() or self._placement.store).scan()

    def _dense_chunks(self, tables: list[int]) -> Iterator[Chunk]:
        stranded = self._placement.stranded_rows() if isinstance(self._placement, CachedPlacement) else None
        for table in tables:
            for start, end in row_ranges(self._layout, table):
                ids = np.arange(start, end)
                yield table, ids, stranded.read(table, ids) if stranded else self._read_records(table, ids)

    def _weights_of(self, number: int, ids: Ids, records: Records) -> Array:
        table = self._layout.tables[number]
        if table.dtype in QUANTIZED_DTYPES:
            return decode(self._layout, number, records)
        return records[:, : table.dim * safetensors.item_bytes(table.dtype)]

    def _set_afresh(self, table: int, ids: Ids, rows: Array) -> None:
        records, placement = encode(self._layout, table, rows), self._placement
        if isinstance(placement, MemoryPlacement):
            self._write_records(table, ids, records)
        else:  # past the cache, where each call costs something for every table
            placement.bypass()
            placement.standing = Standing.CHANGED
            placement.store.append(table, ids, records)

    def _checked_weights(self, name: str, number: int, weights: Array) -> Array:
        table = self._layout.tables[number]
        check_float(name, weights)
        check_has_values(name, weights)
        if tuple(weights.shape) != (table.rows, table.dim):
            expected = [table.rows, table.dim]
            raise ValueError(
                f"{name} must have the shape {expected} of table {table.name!r}, not {list(weights.shape)}"
            )
        return weights.detach() if is_tensor(weights) else weights

    def _tensor_keys(self, names: Mapping[str, str] | None) -> dict[int, str]:
        if names is None:
            names = {table.name: f"{table.name}.weight" for table in self._layout.tables}
        check_mapping("names", names, "tables to keys")
        if not all(isinstance(key, str) for key in names.values()):
            raise TypeError(f"the keys of tensors must be strings, not {list(names.values())}")
        if "__metadata__" in names.values():
            raise ValueError("safetensors keeps the key '__metadata__' for itself")
        if len({key + suffix for key in names.values() for suffix in ("", ".ids")}) != 2 * len(names):
            raise ValueError(f"each table needs a key of its own, but the keys are {list(names.values())}")
        return {self._layout.table_number(name): key for name, key in names.items()}

    def _checked_source(self, reader: safetensors.Reader, number: int, key: str) -> Callable[[int, int], Ids]:
        """Refuses a tensor that does not fit the table. Returns what gives the ids of a range of its rows."""
        table, ids_key = self._layout.tables[number], f"{key}.ids"
        reader.require(key, "float32", "bfloat16", "float16")
        expected = [table.rows, table.dim]
        if ids_key in reader:
            reader.require(ids_key, "int64")
            expected = [*reader.shape(ids_key), table.dim]
        if reader.shape(key) != expected or len(expected) != 2:
            raise ValueError(
                f"tensor {key!r} has the shape {reader.shape(key)}, but table {table.name!r} needs {expected}"
            )
        if ids_key not in reader:
            return np.arange
        for start, end in row_ranges(self._layout, number, expected[0]):
            ids = reader.rows(ids_key, start, end)
            if ids.min() < 0 or ids.max() >= table.rows:
                raise IndexError(f"tensor {ids_key!r} has ids outside the {table.rows} rows of table {table.name!r}")
        return lambda start, end: reader.rows(ids_key, start, end)
