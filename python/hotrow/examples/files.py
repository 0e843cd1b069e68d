"""Finds the CSV, TSV or Parquet files of a log, and streams each through DuckDB as Arrow record batches."""

import argparse
import glob
import io
import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from hotrow.examples.cells import Cell

BLOCK_ROWS = 65_536  # that are read at a time
MOST_LINES_ABOVE_HEADER = 100

# Only the separator is left to guess. Broken rows are set aside, so that they cannot sway the guess, and then reported.
_CSV_OPTIONS = (
    "all_varchar = true, ignore_errors = true, store_rejects = true, comment = '', quote = '\"', escape = '\"'"
)
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_INDEX_NAMES = re.compile(r"unnamed: [\d.]+|__index_level_\d+__")  # what pandas calls an index that had no name


class BadInput(ValueError):
    """The message tells the user what to correct."""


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
        if not path.stat().st_size:
            raise BadInput(f"{path} is empty")
        return {path: {}}
    if not path.is_dir():
        raise BadInput(f"{path} is a pipe or a device, not a file" if path.exists() else f"{path}: no such file")
    # Writers keep their own notes under names that start with _, and glob leaves out those that start with a dot.
    names = [name for name in glob.glob("**", root_dir=path, recursive=True) if f"{os.sep}_" not in os.sep + name]
    names.sort(key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(30), name), name))  # day_2, day_10
    found = {
        path / name: dict(map(unquote, folder.split("=", 1)) for folder in Path(name).parent.parts if "=" in folder)
        for name in names
        if not (path / name).is_dir() and (path / name).stat().st_size
    }
    if not found:
        raise BadInput(f"the folder {path} has no files to read")
    return found


def _quoted(text: str, quote: str = "'") -> str:
    return quote + text.replace(quote, 2 * quote) + quote


class File:
    """One file of a log. `cells` has its columns by name, in lower case."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        path: Path,
        constants: Mapping[str, str],
        needed: Collection[str],
        format: Format,
    ) -> None:
        """The header is the first line that has the `needed` names. `constants` are further columns."""
        self.path, self._database, self._format = path, database, format
        with path.open("rb") as file:
            self._is_parquet = file.read(4) == b"PAR1"
        self._compression = _COMPRESSIONS.get(path.suffix.lower())
        with self._cursor() as cursor:
            lines_above, header = (0, "") if self._is_parquet else self._find_header(needed)
            self._source = self._table_function(lines_above)
            relation = cursor.sql(f"FROM {self._source}")
            types = {name: str(its).lower() for name, its in zip(relation.columns, relation.types, strict=True)}
        self.has_semicolons = ";" in header
        self.cells: dict[str, Cell] = {}
        for name, its_type in types.items():
            self.cells.setdefault(name.strip().lower(), Cell(_quoted(name, '"'), its_type))
        for name, value in constants.items():
            text = "NULL" if value == "__HIVE_DEFAULT_PARTITION__" else _quoted(value)
            self.cells.setdefault(name.strip().lower(), Cell(text, "varchar"))
        made_up = {name for name in self.cells if header and re.fullmatch(r"column\d+", name) and name not in header}
        self.unnamed = made_up | set(filter(_INDEX_NAMES.fullmatch, self.cells))

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.cells:
                raise BadInput(f"{self.path} has no column {name!r}; its header names {self._listed()}")

    def select(
        self, expressions: Sequence[str], where: str = "true", start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        """In the file's order. Without a `stop`, it ends by reporting the first broken row, if there is one."""
        selected = ", ".join(f"{each} AS c{n}" for n, each in enumerate(expressions))
        limit = "" if stop is None else f"LIMIT {stop - start} OFFSET {start}"
        with self._cursor() as cursor:
            yield from blocks_of(cursor, f"SELECT {selected} FROM (FROM {self._source} WHERE {where} {limit})")
            if stop is None and not self._is_parquet:
                self._require_no_loss(cursor)

    def _require_no_loss(self, cursor: duckdb.DuckDBPyConnection) -> None:
        if self._compression:  # DuckDB takes a stream that was cut short for a whole one, and Arrow raises
            with pa.input_stream(self.path, self._compression) as stream:
                while stream.read(1 << 20):
                    pass
        broken = "SELECT line, error_message FROM reject_errors WHERE regexp_matches(csv_line, '\\S') ORDER BY line"
        for line, reason in cursor.execute(f"{broken} LIMIT 1").fetchall():
            header = "" if self._format.names else f"; the header names {self._listed()}"
            raise BadInput(f"{self.path}, line {line}: {reason}{header}")

    def _listed(self) -> str:
        return ", ".join(map(repr, self.cells))

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with self._database.cursor() as cursor:
                yield cursor.execute("SET enable_progress_bar = false")
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split("\nThe search space")[0].split())
            text = f"{self._format.encoding.upper()} text (see --encoding) with one kind of line ending"
            expected = "readable Parquet" if self._is_parquet else f"Parquet, or {text}"
            raise BadInput(f"{self.path} is not {expected}: {reason}") from None

    def _find_header(self, needed: Collection[str]) -> tuple[int, str]:
        """Its number and its text. DuckDB finds it only in a file that has no broken row, and no title in a cell."""
        encoding = self._format.encoding.replace("utf-8", "utf-8-sig")
        with io.TextIOWrapper(pa.input_stream(self.path, self._compression), encoding) as file:
            top = enumerate(itertools.islice(file, MOST_LINES_ABOVE_HEADER + 1))
            lines = [(number, line.lower()) for number, line in top if line.strip()]
        headers = (
            (number, line)
            for number, line in lines
            if self._format.names or {name.strip('"\t\n ') for name in re.split("[,;|\t]", line)} >= set(needed)
        )
        return next(itertools.chain(headers, lines), (0, ""))

    def _table_function(self, lines_above: int) -> str:
        file = f"{_quoted(glob.escape(str(self.path.resolve())))}, hive_partitioning = false"
        if self._is_parquet:
            return f"read_parquet({file})"
        names = ", ".join(map(_quoted, self._format.names or ()))
        header = f"header = false, sep = '\t', names = [{names}]" if names else "header = true"
        bytes_to_text = f"compression = '{self._compression or 'none'}', encoding = {_quoted(self._format.encoding)}"
        return f"read_csv({file}, {bytes_to_text}, skip = {lines_above}, {header}, {_CSV_OPTIONS})"
