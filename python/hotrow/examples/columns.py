"""The columns of a log of any size, in one file or many: checked in one pass, and then read a block at a time."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow as pa
from tqdm import tqdm

import hotrow as hr
from hotrow.examples.cells import Kind
from hotrow.examples.files import BadInput, EmptyFile, File, Format, ParquetFile, column_name, connect, find_files
from hotrow.examples.survey import Position, Survey
from hotrow.examples.text_files import TextFile

CORES_FOR_A_READING_THREAD = 4  # the others train


def _open(database: duckdb.DuckDBPyConnection, path: Path, needed: Collection[str], format: Format) -> File:
    """Some writers give Parquet no suffix, so it is known by its first bytes."""
    with path.open("rb") as file:
        return ParquetFile(database, path) if file.read(4) == b"PAR1" else TextFile(database, path, needed, format)


class Columns:
    """Blank rows are left out if a label, a name or a time is read. Only a few facts about each file are kept."""

    def __init__(self, path: Path, kinds: Mapping[str, Kind], format: Format, others: bool = False) -> None:
        """With `others`, the other columns are bags, unless they have no name or are wholly empty."""
        self._database = connect(hr.get_num_threads())
        self.files: list[File] = []
        for its_path, constants in find_files(path).items():
            with suppress(EmptyFile):
                self.files.append(_open(self._database, its_path, kinds.keys() - map(column_name, constants), format))
                self.files[-1].add_constants(constants)
        if not self.files:
            raise BadInput(f"the folder {path} has no files to read") if path.is_dir() else EmptyFile(path)
        self.kinds = dict(kinds)
        if others:
            named = [name for file in self.files for name in file.cells if not file.is_unnamed(name)]
            self.kinds |= {name: Kind.BAG for name in named if name not in kinds}
        for file in self.files:
            file.require(self.kinds)
            for name, kind in kinds.items():
                if kind is Kind.LABEL:
                    file.require_only_once(name)
        self._survey = self._check(format.decimal)
        self.kinds = {name: kind for name, kind in self.kinds.items() if name in kinds or name in self._survey.filled}
        self._database.execute(f"SET threads = {max(hr.get_num_threads() // CORES_FOR_A_READING_THREAD, 1)}")

    def __len__(self) -> int:
        return sum(self._survey.rows)

    @property
    def decimal(self) -> str:
        return self._survey.decimal

    def has_both_labels(self, start: int) -> bool:
        """Among the rows from `start` on."""
        return sum(last >= start for last in self._survey.last_row_of_label.values()) == 2

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """The rows from `start` to `stop`, with the columns in `kinds`."""
        first = 0
        for number, rows in enumerate(self._survey.rows):
            begin, end, first = max(start - first, 0), min(stop - first, rows), first + rows
            if begin >= end:
                continue
            file = self.files[number]
            values = [file.cells[name].read_as(kind, self.decimal) for name, kind in self.kinds.items()]
            for block in file.select(values, self._survey.condition(number, file), begin, end):
                begin += len(block)
                yield block.rename_columns(list(self.kinds))
            if begin < end:
                raise BadInput(f"{file.path} has lost rows since the program started")

    def _check(self, decimal: str | None) -> Survey:
        """Unless the decimal mark is given, it is the one that fits every number."""
        survey = self._take_survey(decimal or ".")
        if not decimal and survey.doubtful:
            other = self._take_survey(",")
            if not (survey.bad or other.bad):
                raise self._refusal(survey, survey.doubtful, "which is ambiguous; name the decimal mark with --decimal")
            if survey.bad and (not other.bad or other.bad > survey.bad):
                survey = other
        if survey.bad:
            kind = self.kinds[survey.bad.column]
            expected = kind.value.replace("1234.5", f"1234{survey.decimal}5")
            raise self._refusal(survey, survey.bad, f"but must be {expected}")
        if {-1, 0} <= survey.first_of_label.keys():
            later = max(survey.first_of_label[-1], survey.first_of_label[0])
            raise self._refusal(survey, later, "but the labels must be 0 and 1, or -1 and 1, and not a mixture")
        return survey

    def _take_survey(self, decimal: str) -> Survey:
        survey = Survey(decimal)
        checked = {name: kind for name, kind in self.kinds.items() if kind is not Kind.BAG}
        with tqdm(desc="checking the log", unit=" rows", unit_scale=True, delay=2, leave=False) as progress:
            for file in self.files:
                if not survey.bad:
                    survey.add_file(file, checked, progress.update)
        return survey

    def _refusal(self, survey: Survey, position: Position, reason: str) -> BadInput:
        file, row, name = self.files[position.file], position.row, position.column
        (block,) = file.select([file.cells[name].plain], survey.condition(position.file, file), row, row + 1)
        value = "is empty" if (text := block[0][0].as_py()) is None else f"holds {text!r}"
        return BadInput(f"{file.path}, data row {row + 1}: column {name!r} {value}, {reason}")
