"""CSV and its relatives: the options that DuckDB's reader needs for them, and the checks that it has lost no row."""

import io
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from hotrow.examples.files import BadInput, EmptyFile, File, Format, quoted

MOST_LINES_ABOVE_HEADER = 100
BUFFER_BYTES = 4 << 20  # for each thread; twice the longest line that DuckDB takes

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_BROKEN_LINE = re.compile(r"CSV Error on Line: (\d+)\s+Original Line: *\S.*\s+(Expected Number of Columns.*)")


def _has_names(line: str, names: Collection[str]) -> bool:
    return {name.strip().strip('" ') for name in re.split("[,;|\t]", line)}.issuperset(names)


class TextFile(File):
    def __init__(
        self, database: duckdb.DuckDBPyConnection, path: Path, needed: Collection[str], format: Format
    ) -> None:
        """The header is the first line that has the `needed` names."""
        super().__init__(database, path)
        self._format, self._compression = format, _COMPRESSIONS.get(path.suffix.lower())
        self._expected = f"Parquet, or {format.encoding.upper()} text (see --encoding) with one kind of line ending"
        with self._cursor() as cursor:
            lines_above, self._header = self._find_header(needed)
            self._arguments += (
                f", compression = '{self._compression or 'none'}', encoding = {quoted(format.encoding)}"
                f", skip = {lines_above}, header = {not format.names}, buffer_size = {BUFFER_BYTES}"
                ", comment = '', quote = '\"', escape = '\"'"
            )
            separator, names = ("\t", list(format.names)) if format.names else self._sniff(cursor)
        self.has_semicolons = separator == ";"
        self._written_names = format.names or [name.strip().strip('"') for name in self._header.split(separator)]
        for name in names:
            self._add_column(name, "varchar")
        if _has_names(self._header, needed) and not self.cells.keys() >= set(needed):
            raise BadInput(f"{path} has rows that do not split as its header does; look for a quote that is not closed")
        columns = ", ".join(f"{quoted(name)}: 'VARCHAR'" for name in names)
        self._arguments += f", auto_detect = false, sep = {quoted(separator)}, columns = {{{columns}}}"
        # To DuckDB a line of spaces is a broken row, so it sets those aside. `_checked` reports the real ones.
        self._source = f"read_csv({self._arguments}, store_rejects = true)"

    def is_unnamed(self, name: str) -> bool:
        """DuckDB makes up a name for a column that has none."""
        is_made_up = bool(re.fullmatch(r"column\d+", name)) and not _has_names(self._header, [name])
        return is_made_up or super().is_unnamed(name)

    def _find_header(self, needed: Collection[str]) -> tuple[int, str]:
        """Its number and its text. DuckDB's own search takes a title in a spreadsheet's first cell for the header."""
        encoding = self._format.encoding.replace("utf-8", "utf-8-sig")
        with io.TextIOWrapper(pa.input_stream(self.path, self._compression), encoding) as file:
            filled = ((number, line.lower()) for number, line in enumerate(file) if line.strip())
            if not (lines := list(itertools.islice(filled, MOST_LINES_ABOVE_HEADER + 1))):
                raise EmptyFile(self.path)
        for number, line in lines:
            if _has_names(line, needed):
                return number, line
        return lines[0]

    def _sniff(self, cursor: duckdb.DuckDBPyConnection) -> tuple[str, list[str]]:
        """The separator and the columns' names. Broken rows are ignored, so that they cannot sway the guess."""
        sniffed = cursor.sql(f"FROM sniff_csv({self._arguments}, all_varchar = true, ignore_errors = true)")
        ((separator, columns),) = sniffed.project("Delimiter, Columns").fetchall()
        return separator, [column["name"] for column in columns]

    @contextmanager
    def _checked(self, cursor: duckdb.DuckDBPyConnection) -> Iterator[None]:
        try:  # Rows that are set aside stay in memory, so a file in which all are broken must fail at once.
            cursor.sql(f"FROM read_csv({self._arguments}) LIMIT 1").fetchall()
        except duckdb.InvalidInputException as error:
            for line, reason in _BROKEN_LINE.findall(str(error)):
                raise self._broken(line, reason) from None
        yield
        if self._compression:  # DuckDB takes a stream that was cut short for a whole one, and Arrow raises
            with pa.input_stream(self.path, self._compression) as stream:
                while stream.read(BUFFER_BYTES):
                    pass
        broken = "SELECT line, error_message FROM reject_errors WHERE regexp_matches(csv_line, '\\S') ORDER BY line"
        for line, reason in cursor.execute(f"{broken} LIMIT 1").fetchall():
            raise self._broken(line, reason)

    def _broken(self, line: object, reason: str) -> BadInput:
        header = "" if self._format.names else f"; the header names {self._listed()}"
        return BadInput(f"{self.path}, line {line}: {reason}{header}")
