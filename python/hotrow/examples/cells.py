"""What a cell means, as DuckDB's SQL, so that a value is the same whichever program saved the file.

Most cells are already spelled plainly. Each expression tries that first, since cleaning costs ten times as much.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

import duckdb

# No-break and wide spaces, the minus sign, and the full-width point and digits; then what each stands for.
_TYPED = "'\u00a0\u202f\u3000\u2212\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))) + "', '   -.0123456789'"
# A cell that `_cleaned_ids` would only split: ASCII, with no value that is empty, is padded or might end as 7.0 does.
_NEEDS_NO_CLEANING = re.compile("{0}+(?:(?:[ |]{0}|[.][1-9A-Za-z]){0}*)*".format("[-!-,/-{}~]"))
# How databases, data frames and spreadsheets write a number that is missing, in lower case.
_MISSING = "'', 'null', '\\n', 'na', 'n/a', '#n/a', '<na>', 'nan', 'none'"
_INTEGERS = {sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")}


class Kind(Enum):
    """What a column is read as. A value says what its cells must be."""

    NUMBER = "a finite number such as 1234.5"
    LABEL = "0 or 1, -1 or 1, or true or false"
    TIME = "a number or a date such as 2024-12-31 23:59:00"
    NAME = "filled in"
    BAG = "text"


def _plain(text: str) -> str:
    text = f"CASE WHEN strlen({text}) = length({text}) THEN {text} ELSE translate(nfc_normalize({text}), {_TYPED}) END"
    return f"nullif(trim({text}), '')"


def _of_plain(text: str, expression: Callable[[str], str]) -> str:
    """`expression` of the plain text. A list of one gives that a name, so that it is worked out only once."""
    return f"([{expression('plain')} FOR plain IN [{_plain(text)}]])[1]"


def as_id(text: str) -> str:
    """pandas writes 7 as 7.0 in any column that has an empty cell."""
    return f"regexp_replace(trim({text}), '^(-?[0-9]+)[.]0+$', '\\1')"


def _cleaned_ids(text: str) -> str:
    return f"[{as_id('part')} FOR part IN string_split(coalesce({_plain(text)}, ''), '|') IF trim(part) != '']"


def _ungrouped_number(text: str, decimal: str) -> str:
    if decimal == ",":
        text = f"replace(replace({text}, '.', '?'), ',', '.')"
    return f"try_cast({text} AS DOUBLE)"


def _number(text: str, decimal: str) -> str:
    """NaN where the number is missing. Thousands must be grouped in threes, or 2,5 would pass for 25."""
    separator = f"[{'.' if decimal == ',' else ','} ''\u2019]"
    grouped = f"[-+]?[1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+([{decimal}][0-9]*)?"
    digits = f"if(regexp_full_match({text}, '{grouped}'), regexp_replace({text}, '{separator}', '', 'g'), {text})"
    return f"if(lower(coalesce({text}, '')) IN ({_MISSING}), 'nan'::DOUBLE, {_ungrouped_number(digits, decimal)})"


@dataclass(frozen=True)
class Cell:
    """A column's cell. Its type in the file changes how fast it is read, and never what it means."""

    column: str  # in SQL
    type: str  # DuckDB's name, such as "bigint" or "varchar[]"

    @property
    def text(self) -> str:
        if self.type == "blob":  # some writers do not mark their text as such
            return f"coalesce(try(decode({self.column})), {self.column}::VARCHAR)"
        return f"array_to_string({self.column}, '|')" if self.type.endswith("[]") else f"{self.column}::VARCHAR"

    @property
    def plain(self) -> str:
        return _plain(self.text)

    @property
    def filled(self) -> str:
        if self.type.removesuffix("[]") in {*_INTEGERS, "float", "double", "boolean"}:
            return f"{f'list_min({self.column})' if self.type.endswith('[]') else self.column} IS NOT NULL"
        starts_plainly = f"ascii({self.text}) BETWEEN 33 AND 126"
        return (
            f"CASE WHEN {starts_plainly} THEN true WHEN {self.text} != '' THEN {self.plain} IS NOT NULL ELSE false END"
        )

    def has_any(self, characters: str) -> str:
        return "(" + " OR ".join(f"contains({self.text}, '{each}')" for each in characters) + ") IS TRUE"

    def read_as(self, kind: Kind, decimal: str) -> str:
        """A list of text for a bag, and text for a name. Otherwise a double: NaN if missing, and null if unreadable."""
        if kind is Kind.BAG:
            return self._bag()
        if kind is Kind.NAME:
            return self.plain
        return self._double(kind, decimal if self.type == "varchar" else ".")

    def _bag(self) -> str:
        if self.type in _INTEGERS:
            return f"if({self.column} IS NULL, NULL, [{self.text}])"
        if self.type.removesuffix("[]") in _INTEGERS:
            return f"[x::VARCHAR FOR x IN {self.column} IF x IS NOT NULL]"
        clean = f"regexp_full_match({self.text}, '{_NEEDS_NO_CLEANING.pattern}') IS NOT FALSE"
        return (
            f"string_split(if({clean}, {self.text}, nullif(array_to_string({_cleaned_ids(self.text)}, '|'), '')), '|')"
        )

    def _double(self, kind: Kind, decimal: str) -> str:
        if self.type in {*_INTEGERS, "double"} or (self.type == "boolean" and kind is Kind.LABEL):
            return f"coalesce({self.column}::DOUBLE, 'nan')"
        word = {Kind.LABEL: "try_cast({} AS BOOLEAN)::DOUBLE", Kind.TIME: "epoch(try_cast({} AS TIMESTAMPTZ))"}
        as_word = word.get(kind, "NULL").format
        quickly = _ungrouped_number(f"coalesce({self.text}, 'nan')", decimal)
        cleaned = _of_plain(self.text, lambda plain: f"coalesce({_number(plain, decimal)}, {as_word(plain)})")
        return f"coalesce({quickly}, {as_word(self.text)}, {cleaned})"


@functools.cache
def _empty_database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1})


def split_cells(cells: Sequence[str]) -> list[list[str]]:
    """The bags of cells that come from no file, as a file would give them. Any thread may call it."""
    values = [cell.split("|") if cell else [] for cell in cells]
    # A query takes over a millisecond, and most cells can do without one.
    if unclean := [n for n, cell in enumerate(cells) if cell and not _NEEDS_NO_CLEANING.fullmatch(cell)]:
        query = f"SELECT {_cleaned_ids('text')} FROM unnest(?::VARCHAR[]) AS given(text)"
        with _empty_database().cursor() as cursor:
            cleaned = cursor.execute(query, [[cells[n] for n in unclean]]).fetchall()
        for n, (its,) in zip(unclean, cleaned, strict=True):
            values[n] = its
    return values
