"""Arrow's arrays, whose buffers are read in place. Only this module imports pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa

from hotrow.columns.conversions import Column, Conversion, Text, ToFloats, ToIds, Vector, offsets_of
from hotrow.cpu.runtime.pool import require_room

_NUMBERS = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "bhiqBHIQefd")}  # integers and floats
_ENTRY_BYTES = {
    **dict.fromkeys([pa.string().id, pa.binary().id], 4),
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], 8),
    **dict.fromkeys([pa.string_view().id, pa.binary_view().id], 16),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_FRAMES = (pa.Table, pa.RecordBatch)


def imported(column: Any) -> Any:
    """pyarrow's own object for anything that has the PyCapsule protocol."""
    if isinstance(column, (pa.Array, pa.ChunkedArray, *_FRAMES)):
        return column
    return pa.chunked_array(column) if hasattr(column, "__arrow_c_stream__") else pa.array(column)


def named_columns(frame: Any) -> list[tuple[str, Any]] | None:
    if isinstance(frame := imported(frame), _FRAMES):
        return list(zip(frame.schema.names, frame.columns, strict=True))
    if isinstance(frame.type, pa.StructType):  # which is how the protocol carries a table
        return list(zip([field.name for field in frame.type], frame.flatten(), strict=True))
    return None


def read(column: Any, conversion: Conversion) -> Column:
    if not isinstance(column, pa.ChunkedArray):
        return _read_array(column, conversion)
    if column.num_chunks <= 1:
        return _read_array(column.chunk(0) if column.num_chunks else pa.nulls(0, column.type), conversion)
    values, offsets = zip(*[_read_array(chunk, conversion) for chunk in column.chunks], strict=True)
    lengths = None if offsets[0] is None else np.concatenate([np.diff(each) for each in offsets])
    return np.concatenate(values), None if lengths is None else offsets_of(lengths)


def _read_array(array: Any, conversion: Conversion) -> Column:
    kind = array.type
    if kind.id in _NUMBERS:
        return conversion.of_array(_numbers(array), _absent(array)), None
    if kind.id in _ENTRY_BYTES:
        return conversion.of_text(_text(array)), None
    require_room(8 * len(array), conversion.name)  # runs and nulls can be of any length
    if isinstance(kind, _LISTS):
        return _read_lists(array, conversion)
    if isinstance(kind, pa.DictionaryType):
        return _read_chosen(array.dictionary, array.indices, conversion)
    if isinstance(kind, pa.RunEndEncodedType):
        runs = np.searchsorted(_numbers(array.run_ends), np.arange(len(array)) + array.offset, "right")
        return _read_chosen(array.values, pa.array(runs), conversion)
    if isinstance(kind, pa.BaseExtensionType):
        return _read_array(array.storage, conversion)
    if pa.types.is_null(kind):
        return conversion.of_array(np.zeros(len(array), np.int64), np.ones(len(array), bool)), None
    if pa.types.is_fixed_size_binary(kind):
        return _read_array(array.cast(pa.large_binary()), conversion)
    if pa.types.is_decimal(kind):  # the integers of many databases
        return _read_array(_cast_decimals(array, conversion), conversion)
    if pa.types.is_boolean(kind):
        return conversion.of_array(array.fill_null(False).to_numpy(False), _absent(array)), None
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return conversion.of_array(array.to_numpy(False), _absent(array)), None
    raise conversion.refusal(str(kind))


def _numbers(array: Any) -> Vector:
    """With whatever stands in the places of nulls."""
    dtype = _NUMBERS[array.type.id]
    if not len(array):  # it may have no buffer
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _absent(array: Any) -> Vector | None:
    if not array.null_count:
        return None
    skipped, first = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8, (first + len(array) + 7) // 8, skipped)
    return np.unpackbits(~bits, bitorder="little")[first : first + len(array)].view(bool)


def _text(array: Any) -> Text:
    return Text(len(array), array.offset, _ENTRY_BYTES[array.type.id], array.buffers())


def _cast_decimals(array: Any, conversion: Conversion) -> Any:
    for kind in [pa.float64()] if isinstance(conversion, ToFloats) else [pa.int64(), pa.uint64()]:
        try:
            return array.cast(kind)
        except pa.ArrowInvalid:
            pass
    raise ValueError(f"{conversion.name} has decimals that are not whole, or do not fit in 64 bits")


def _read_chosen(values: Any, codes: Any, conversion: Conversion) -> Column:
    """Text is converted once for each value. Others are chosen first, so that an unused one is not refused."""
    while isinstance(values.type, pa.DictionaryType):
        values, codes = values.dictionary, values.indices.take(codes)
    if values.type.id in _ENTRY_BYTES:
        return conversion.of_text(_text(values), _read_array(codes, ToIds(conversion.name))[0]), None
    return _read_array(values.take(codes), conversion)


def _read_lists(array: Any, conversion: Conversion) -> Column:
    flat, offsets = _flatten(array, conversion.name)
    values, inner_offsets = _read_array(flat, conversion)
    if inner_offsets is not None:
        raise TypeError(f"{conversion.name} has lists of lists, but a bag holds single values")
    return values, offsets


def _flatten(array: Any, name: str) -> tuple[Any, Vector]:
    """The values of the lists that are not null, and their offsets."""
    kind, values, absent = array.type, array.values, _absent(array)
    if not len(array):
        return values.slice(0, 0), np.zeros(1, np.int64)
    # pyarrow trusts the offsets, and its own check would read all that a slice leaves out.
    if isinstance(kind, (pa.ListViewType, pa.LargeListViewType)):
        offsets, starts, lengths = None, _numbers(array.offsets).astype(np.int64), _numbers(array.sizes)
        is_outside = ((starts | lengths) < 0) | (lengths > len(values) - starts)
        is_damaged = bool((is_outside if absent is None else is_outside & ~absent).any())
    else:
        if isinstance(kind, pa.FixedSizeListType):
            offsets = np.arange(array.offset, array.offset + len(array) + 1) * kind.list_size
        else:
            offsets = _numbers(array.offsets).astype(np.int64)
        first, last, lengths = offsets.item(0), offsets.item(-1), offsets[1:] - offsets[:-1]
        is_damaged = first < 0 or last > len(values) or bool(np.count_nonzero(offsets[1:] < offsets[:-1]))
    if is_damaged:
        raise ValueError(f"{name} is damaged: an offset of its lists is out of order or out of range")
    if offsets is not None and (absent is None or not np.count_nonzero(lengths[absent])):
        return values.slice(first, last - first), offsets - first
    offsets = offsets_of(lengths if absent is None else np.where(absent, 0, lengths))
    require_room(8 * offsets.item(-1), name)  # views may overlap
    return array.flatten(), offsets
