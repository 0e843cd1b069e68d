"""Finds the files of a log, and streams each through DuckDB as Arrow record batches, in the order of its rows."""

import argparse
import glob
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from hotrow.examples.cells import Cell

BLOCK_ROWS = 65_536  # that are read at a time

# In DuckDB's errors: options that our users cannot set, and a line that may be megabytes long.
_ADVICE_AND_DATA = re.compile(r"(?:The search space|Possible fixes|Possible Solution)(?s:.*)|Original Line:.*")
_INDEX_NAMES = re.compile(r"unnamed: [\d.]+|__index_level_\d+__")  # what pandas calls an index that had no name
_WRITERS_NOTES = re.compile(r"(^|/)_|\.crc$")  # glob itself leaves out the names that start with a dot
_HISTORIES = "_delta_log", ".hoodie"  # of tables whose folders keep the files of earlier versions


class BadInput(ValueError):
    """The message tells the user what to correct."""


class EmptyFile(BadInput):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is empty")


@dataclass(frozen=True)
class Format:
    """What a text file cannot say of itself."""

    names: Sequence[str] | None = None  # the columns of a tab-separated file that has no header
    decimal: str | None = None
    encoding: str = "utf-8"


def add_format_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',' (default: the one that fits every number)")
    add("--encoding", choices=["utf-8", "utf-16", "latin-1"], default="utf-8", help="of text (default: %(default)s)")


def connect(threads: int, **settings: str) -> duckdb.DuckDBPyConnection:
    """Its cache of files would grow with the log, so it is off."""
    database = duckdb.connect(config={"threads": threads, "enable_external_file_cache": False, **settings})
    return database.execute("SET enable_progress_bar = false")


def blocks_of(connection: duckdb.DuckDBPyConnection, query: str) -> pa.RecordBatchReader:
    relation = connection.sql(query)
    name = "to_arrow_reader" if hasattr(type(relation), "to_arrow_reader") else "fetch_arrow_reader"  # before 1.5
    return getattr(relation, name)(BLOCK_ROWS)


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            crc = zlib.crc32(piece, crc)
    return crc


def find_files(path: Path) -> dict[Path, dict[str, str]]:
    """The files in their order, each with the columns that folders such as `country=FR` give it."""
    if path.is_file():
        return {path: {}}
    if not path.is_dir():
        raise BadInput(f"{path} is a pipe or a device, not a file" if path.exists() else f"{path}: no such file")
    for history in _HISTORIES:
        if (path / history).exists():
            raise BadInput(f"{path} has a {history}, and so may hold rows that were deleted; export the table's rows")
    names = [name for name in glob.glob("**", root_dir=path, recursive=True) if not _WRITERS_NOTES.search(name)]
    names.sort(key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(30), name), name))  # day_2, day_10
    return {
        path / name: {unquote(key): unquote(value) for key, value in re.findall("([^/=]+)=([^/]*)/", name)}
        for name in names
        if not (path / name).is_dir()
    }


def column_name(given: str) -> str:
    return given.strip().lower()


def quoted(text: str, quote: str = "'") -> str:
    return quote + text.replace(quote, 2 * quote) + quote


def _pattern_of(path: Path) -> str:
    """DuckDB takes any path for a pattern, and in a pattern it takes a backslash for a slash."""
    pattern = glob.escape(name := str(path.resolve()))
    if "\\" in name and pattern != name:
        raise BadInput(f"{name} has both a backslash and one of * ? [ in its path; rename it")
    return pattern


class File:
    """One file of a log. `cells` has its columns by name, in lower case."""

    has_semicolons = False
    _source: str  # the call of DuckDB's reader
    _expected: str  # what the file must be
    _written_names: Sequence[str]  # of its columns, before DuckDB renames those that repeat

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path) -> None:
        self.path, self._database = path, database
        self._arguments = f"{quoted(_pattern_of(path))}, hive_partitioning = false"
        self.cells: dict[str, Cell] = {}
        self.constants: dict[str, str] = {}  # columns that come from the names of its folders

    def add_constants(self, constants: Mapping[str, str]) -> None:
        self.constants = dict(constants)
        for name, value in constants.items():
            text = "NULL" if value == "__HIVE_DEFAULT_PARTITION__" else quoted(value)
            self.cells.setdefault(column_name(name), Cell(text, "varchar"))

    def is_unnamed(self, name: str) -> bool:
        return bool(_INDEX_NAMES.fullmatch(name))

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.cells:
                raise BadInput(f"{self.path} has no column {name!r}; its header names {self._listed()}")

    def require_only_once(self, label: str) -> None:
        """A second one would be taken for a feature, and give the answer away."""
        if sum(column_name(name) == label for name in self._written_names) > 1:
            raise BadInput(f"{self.path} has more than one column {label!r}; keep only one")

    def select(self, expressions: Sequence[str], where: str, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Of the rows that meet `where`, those from `start` to `stop`."""
        with self._cursor() as cursor:
            rows = f"(FROM {self._source} WHERE {where} LIMIT {stop - start} OFFSET {start})"
            yield from _selected(cursor, expressions, rows)

    def scan(self, expressions: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All rows. It raises unless the whole file can be read."""
        with self._cursor() as cursor, self._checked(cursor):
            yield from _selected(cursor, expressions, self._source)

    def _checked(self, cursor: duckdb.DuckDBPyConnection) -> AbstractContextManager[None]:
        return nullcontext()

    def _add_column(self, name: str, type: str) -> None:
        column = quoted(name, '"')
        if type in ("float", "double"):  # NaN marks a gap, in a column of ids too
            column = f"if(isnan({column}), NULL, {column})"
        self.cells.setdefault(column_name(name), Cell(column, type))

    def _listed(self) -> str:
        return ", ".join(map(repr, self.cells))

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with self._database.cursor() as cursor:
                yield cursor.execute("SET enable_progress_bar = false")
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(_ADVICE_AND_DATA.sub("", str(error)).split())
            raise BadInput(f"{self.path} is not {self._expected}: {reason}") from None


def _selected(cursor: duckdb.DuckDBPyConnection, expressions: Sequence[str], rows: str) -> pa.RecordBatchReader:
    return blocks_of(cursor, f"SELECT {', '.join(f'{each} AS c{n}' for n, each in enumerate(expressions))} FROM {rows}")


class ParquetFile(File):
    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path) -> None:
        super().__init__(database, path)
        self._source = f"read_parquet({self._arguments}, can_have_nan = true)"  # the files' statistics leave NaN out
        self._expected = "readable Parquet"
        with self._cursor() as cursor:
            relation = cursor.sql(f"FROM {self._source}")
            self._written_names = pq.read_schema(path.resolve()).names
            for name, type in zip(relation.columns, relation.types, strict=True):
                self._add_column(name, str(type).lower())
