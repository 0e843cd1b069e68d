"""Safetensors files, by ranges of rows: the format's own library writes only whole tensors that are in memory.

A file is the length of a JSON header in eight bytes, the header, and the tensors' bytes end to end.
"""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hotrow.store import sync_path

# The format's name for each dtype, and a NumPy type of the same size.
_DTYPES = {"float32": ("F32", "<f4"), "bfloat16": ("BF16", "<u2"), "float16": ("F16", "<f2"), "int64": ("I64", "<i8")}
_BY_CODE = {code: name for name, (code, _) in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # the format's limit

Shapes = Mapping[str, tuple[str, list[int]]]  # each tensor's dtype and shape


def item_bytes(dtype: str) -> int:
    return np.dtype(_DTYPES[dtype][1]).itemsize


class Writer:
    def __init__(self, file: BinaryIO, shapes: Shapes) -> None:
        header: dict[str, Any] = {}
        self.size = 0
        for key, (dtype, shape) in sorted(shapes.items(), key=lambda item: -item_bytes(item[1][0])):  # stays aligned
            start, self.size = self.size, self.size + math.prod(shape) * item_bytes(dtype)
            header[key] = {"dtype": _DTYPES[dtype][0], "shape": shape, "data_offsets": [start, self.size]}
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file = file
        self._positions = {key: file.tell() + entry["data_offsets"][0] for key, entry in header.items()}

    def append(self, key: str, rows: NDArray[Any]) -> int:
        """Writes the tensor's next rows, and returns their size."""
        self._file.seek(self._positions[key])
        self._file.write(np.ascontiguousarray(rows).data)
        self._positions[key] += rows.nbytes
        return rows.nbytes


@contextmanager
def writing(file_name: str, shapes: Shapes) -> Iterator[Writer]:
    """The file appears under its name only once it is whole."""
    if (path := Path(file_name)).is_dir():
        raise IsADirectoryError(errno.EISDIR, "the export is one file, and this is a directory", str(path))
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(unfinished, "xb") as file:
            writer = Writer(file, shapes)
            space = shutil.disk_usage(path.parent)
            if space.total and writer.size > space.free:  # one without a limit, such as ramfs, reports no size
                message = f"the disk has no room for {writer.size:,} bytes; written_only=True leaves out unwritten rows"
                raise OSError(errno.ENOSPC, message, str(path))
            yield writer
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        sync_path(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        self._start = 8 + length
        try:
            if length > min(self._size - 8, _LONGEST_HEADER):
                raise ValueError("the header is longer than the file")
            self._header = dict(json.loads(file.read(length)))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{file.name} is not a safetensors file: {error}") from error

    def __contains__(self, key: str) -> bool:
        return key in self._header

    def require(self, key: str, *dtypes: str) -> None:
        """Refuses a tensor that is missing, malformed or of another dtype. The other methods rely on it."""
        if key not in self:
            others = [name for name in self._header if name != "__metadata__"]
            raise ValueError(f"{self._file.name} has no tensor {key!r}; pick among {others[:20]} with names=")
        try:
            entry = self._header[key]
            dtype, shape, (start, end) = _BY_CODE.get(entry["dtype"]), list(entry["shape"]), entry["data_offsets"]
            well_formed = all(type(number) is int and number >= 0 for number in (*shape, start, end))
        except (ValueError, TypeError, KeyError):
            well_formed = False
        if well_formed and (dtype is None or dtype not in dtypes):
            raise TypeError(f"tensor {key!r} is {entry['dtype']}, but must be {' or '.join(dtypes)}")
        if (
            not well_formed
            or end - start != math.prod(shape) * item_bytes(str(dtype))
            or self._start + end > self._size
        ):
            raise ValueError(f"tensor {key!r} in {self._file.name} is malformed or cut short")

    def shape(self, key: str) -> list[int]:
        return list(self._header[key]["shape"])

    def rows(self, key: str, start: int, end: int) -> NDArray[Any]:
        """Floats come as float32."""
        entry = self._header[key]
        dtype, row_shape = _BY_CODE[entry["dtype"]], entry["shape"][1:]
        row_bytes = math.prod(row_shape) * item_bytes(dtype)
        self._file.seek(self._start + entry["data_offsets"][0] + start * row_bytes)
        data = self._file.read((end - start) * row_bytes)
        rows = np.frombuffer(data, _DTYPES[dtype][1]).reshape(end - start, *row_shape)
        if dtype == "bfloat16":
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.int64 if dtype == "int64" else np.float32)


@contextmanager
def reading(path: str) -> Iterator[Reader]:
    with open(path, "rb") as file:
        yield Reader(file)
