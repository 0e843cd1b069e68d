"""Reads a CSV, TSV or Parquet file, and hands out its columns as arrays."""

import functools
import glob
import gzip
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

# Only the separator is left to guess. Broken rows are set aside, so that they cannot sway the guess, and then reported.
_CSV_OPTIONS: dict[str, Any] = {
    "all_varchar": True,
    "ignore_errors": True,
    "store_rejects": True,
    "comment": "",
    "quotechar": '"',
    "escapechar": '"',
    "hive_partitioning": False,
}
# No-break and wide spaces, the minus sign, and the full-width point and digits; then what each stands for.
_TYPED = "'\u00a0\u202f\u3000\u2212\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))) + "', '   -.0123456789'"
# A value that the SQL below would leave as it is: ASCII, with no space, no | and no ending such as .0
_NEEDS_NO_CLEANING = re.compile(r"(?!.*[.]0+$)[!-{}~]+")


class BadInput(ValueError):
    """The message tells the user what to correct."""


def _quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _plain(text: str) -> str:
    """SQL for one spelling of a cell, so that a value has the same id whichever program saved the file."""
    text = f"CASE WHEN strlen({text}) = length({text}) THEN {text} ELSE translate(nfc_normalize({text}), {_TYPED}) END"
    return f"nullif(trim({text}), '')"


def _id(text: str) -> str:
    """SQL for a value as an id. pandas writes 7 as 7.0 in any column that has an empty cell."""
    return f"regexp_replace(trim({text}), '^(-?[0-9]+)[.]0+$', '\\1')"


def _ids(cell: str) -> str:
    """SQL for the list of values between a plain cell's `|`s."""
    return f"[{_id('part')} FOR part IN string_split(coalesce({cell}, ''), '|') IF trim(part) != '']"


@functools.cache
def _empty_database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1})


def split_cells(cells: Sequence[str]) -> list[list[str]]:
    """The values of cells that come from no file, as `Columns.lists` would read them. Any thread may call it."""
    values = [cell.split("|") if cell else [] for cell in cells]
    # A query takes over a millisecond, and most cells can do without one.
    if unclean := [n for n, its in enumerate(values) if not all(map(_NEEDS_NO_CLEANING.fullmatch, its))]:
        plain = f"SELECT {_plain('text')} AS cell FROM unnest(?::VARCHAR[]) AS given(text)"
        with _empty_database().cursor() as cursor:
            cleaned = cursor.execute(f"SELECT {_ids('cell')} FROM ({plain})", [[cells[n] for n in unclean]]).fetchall()
        for n, (its,) in zip(unclean, cleaned, strict=True):
            values[n] = its
    return values


def _blank_lines_on_top(path: Path) -> int:
    """DuckDB would read the header as a row of data after them."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return next((number for number, line in enumerate(file) if line.strip()), 0)


class Columns:
    """A file's cells, as plain text. Names match in any letter case; empty rows are dropped."""

    def __init__(self, path: Path, names: Sequence[str] | None = None) -> None:
        """`names` are the columns of a tab-separated file that has no header."""
        if not path.is_file():
            raise BadInput(f"{path} is a folder or a pipe, not a file" if path.exists() else f"{path}: no such file")
        if not path.stat().st_size:
            raise BadInput(f"{path} is empty")
        self._path = path
        self._database = duckdb.connect().execute("SET enable_progress_bar = false")
        pattern = glob.escape(str(path.resolve()))
        layout: dict[str, Any] = {"header": False, "sep": "\t", "names": list(names)} if names else {"header": True}
        try:
            if parquet := path.suffix.lower() == ".parquet":
                file = self._database.read_parquet(pattern, hive_partitioning=False)
            else:
                file = self._database.read_csv(pattern, skiprows=_blank_lines_on_top(path), **_CSV_OPTIONS, **layout)
            self.names = [name.strip().lower() for name in file.columns]
            cells = [
                f"array_to_string({_quoted(name)}, '|')" if kind.id == "list" else f"{_quoted(name)}::VARCHAR"
                for name, kind in zip(file.columns, file.types, strict=True)
            ]
            file = file.project(", ".join(f"{_plain(cell)} AS c{i}" for i, cell in enumerate(cells)))
            file.filter(f"coalesce({', '.join(file.columns)}) IS NOT NULL").create("cells")
        except (duckdb.Error, OSError, EOFError, UnicodeError, zlib.error) as error:
            reason = " ".join(str(error).split("\nThe search space")[0].split())
            raise BadInput(f"{path} is not Parquet, or UTF-8 text with one kind of line ending: {reason}") from None
        if not parquet:
            broken = "SELECT line, error_message FROM reject_errors WHERE regexp_matches(csv_line, '\\S') ORDER BY line"
            for line, reason in self._database.execute(f"{broken} LIMIT 1").fetchall():
                header = "" if names else f"; the first line must be the header, and names {self._listed()}"
                raise BadInput(f"{path}, line {line}: {reason}{header}")

    def _listed(self) -> str:
        return ", ".join(map(repr, self.names))

    def __len__(self) -> int:
        return int(self._select("count(*)")[0])

    def is_empty(self, name: str) -> bool:
        return not self._select(f"count(c{self.column(name)})")[0]

    def column(self, name: str) -> int:
        if name.strip().lower() not in self.names:
            raise BadInput(f"{self._path} has no column {name!r}; its header names {self._listed()}")
        return self.names.index(name.strip().lower())

    def _select(self, expression: str) -> np.ndarray:
        return np.asarray(self._database.execute(f"SELECT {expression} AS value FROM cells").fetchnumpy()["value"])

    def _refuse(self, name: str, condition: str, expected: str) -> None:
        cell = f"c{self.column(name)}"
        for row, text in self._database.execute(
            f"SELECT rowid, {cell} FROM cells WHERE {condition} LIMIT 1"
        ).fetchall():
            value = "is empty" if text is None else f"holds {text!r}"
            raise BadInput(f"{self._path}, data row {row + 1}: column {name!r} {value}, but must be {expected}")

    def numbers(self, name: str) -> np.ndarray:
        """Empty cells are 0."""
        number = f"try_cast(coalesce(c{self.column(name)}, '0') AS DOUBLE)"
        self._refuse(name, f"isfinite({number}) IS NOT TRUE", "a finite number such as 1234.5")
        return self._select(number)

    def flags(self, name: str) -> np.ndarray:
        cell = f"c{self.column(name)}"
        flag = f"coalesce(try_cast({cell} AS DOUBLE), try_cast({cell} AS BOOLEAN)::DOUBLE)"
        self._refuse(name, f"({flag} IN (0, 1)) IS NOT TRUE", "0 or 1")
        return self._select(flag)

    def times(self, name: str) -> np.ndarray:
        """Seconds, from numbers or ISO dates."""
        cell = f"c{self.column(name)}"
        time = f"coalesce(try_cast({cell} AS DOUBLE), epoch(try_cast({cell} AS TIMESTAMPTZ)))"
        self._refuse(name, f"isfinite({time}) IS NOT TRUE", "a number or a date such as 2024-12-31 23:59:00")
        return self._select(time)

    def codes(self, name: str) -> np.ndarray:
        """Each cell's number among the column's distinct values."""
        cell = f"c{self.column(name)}"
        self._refuse(name, f"{cell} IS NULL", "filled in")
        query = f"SELECT dense_rank() OVER (ORDER BY {_id(cell)}) - 1 AS value FROM cells ORDER BY rowid"
        return np.asarray(self._database.execute(query).fetchnumpy()["value"])

    def distinct(self, name: str) -> np.ndarray:
        """The value that each of `codes` stands for."""
        cell = f"c{self.column(name)}"
        query = f"SELECT min({cell}) AS value FROM cells GROUP BY {_id(cell)} ORDER BY {_id(cell)}"
        return np.asarray(self._database.execute(query).fetchnumpy()["value"])

    def lists(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The values between each cell's `|`s, and how many each cell has."""
        parts = _ids(f"c{self.column(name)}")
        return self._select(f"unnest({parts})"), self._select(f"len({parts})")
