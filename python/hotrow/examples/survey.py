"""The first pass over a log, which counts its rows and finds a bad cell before any time is spent on training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hotrow.examples.cells import Kind
from hotrow.examples.files import File

_IS_BAD: dict[Kind, Callable[[np.ndarray], np.ndarray]] = {
    Kind.NUMBER: np.isinf,
    Kind.LABEL: lambda values: (values != 0) & (abs(values) != 1),
    Kind.TIME: lambda values: ~np.isfinite(values),
    Kind.NAME: np.logical_not,
}


class Position(NamedTuple):
    file: int
    row: int  # among the file's rows that are not blank
    column: str


@dataclass
class Survey:
    """What the files hold, when read with one decimal mark. It ends at the first bad cell."""

    decimal: str
    rows: list[int] = field(default_factory=list)  # of each file
    with_blank_rows: set[int] = field(default_factory=set)  # files
    filled: set[str] = field(default_factory=set)  # columns that are not wholly empty
    first_of_label: dict[int, Position] = field(default_factory=dict)
    last_row_of_label: dict[int, int] = field(default_factory=dict)  # counted over all files
    doubtful: Position | None = None  # the first number that the other decimal mark would change
    bad: Position | None = None

    def add_file(self, file: File, kinds: Mapping[str, Kind], report_rows: Callable[[int], object]) -> None:
        # Where commas or tabs separate the cells, 1.250 is not in doubt. Semicolons are used where it means 1250.
        marks = ",." if file.has_semicolons else ","
        numeric = {name: file.cells[name] for name, kind in kinds.items() if kind is not Kind.NAME}
        groups = [
            {name: cell.filled for name, cell in file.cells.items()},
            {name: f"coalesce({cell.read_as(kinds[name], self.decimal)}, 'inf')" for name, cell in numeric.items()},
            {name: cell.has_any(marks) for name, cell in numeric.items() if cell.type == "varchar"},
        ]
        # Where no cell must be filled in, a row of empty ones is a sample, or later scores would be beside other rows.
        may_be_empty = all(kind is Kind.NUMBER for kind in kinds.values())
        rows_before = sum(self.rows)
        self.rows.append(0)
        for block in file.scan([expression for group in groups for expression in group.values()]):
            report_rows(len(block))
            columns = (column.to_numpy(zero_copy_only=False) for column in block.columns)
            filled, values, doubtful = ({name: next(columns) for name in group} for group in groups)
            self.filled.update(name for name, flags in filled.items() if flags.any())
            if not (kept := np.logical_or.reduce(list(filled.values())) | may_be_empty).all():
                self.with_blank_rows.add(len(self.rows) - 1)
                filled, values, doubtful = (
                    {name: its[name][kept] for name in its} for its in (filled, values, doubtful)
                )
            self.doubtful = self.doubtful or self._first(doubtful)
            self.bad = self._first({name: _IS_BAD[kind]((filled | values)[name]) for name, kind in kinds.items()})
            if self.bad:
                return
            for name in (name for name, kind in kinds.items() if kind is Kind.LABEL):
                self._note_labels(name, values[name], rows_before + self.rows[-1])
            self.rows[-1] += int(np.count_nonzero(kept))

    def condition(self, number: int, file: File) -> str:
        """In SQL, what the rows of that file meet unless they are blank."""
        return " OR ".join(cell.filled for cell in file.cells.values()) if number in self.with_blank_rows else "true"

    def _first(self, flags: Mapping[str, np.ndarray]) -> Position | None:
        """The first cell of the current block that is flagged."""
        rows = {name: self.rows[-1] + int(its.argmax()) for name, its in flags.items() if its.any()}
        return min((Position(len(self.rows) - 1, row, name) for name, row in rows.items()), default=None)

    def _note_labels(self, name: str, labels: np.ndarray, first_row: int) -> None:
        for label in -1, 0, 1:
            if first := self._first({name: (matches := labels == label)}):
                self.first_of_label.setdefault(label, first)
                self.last_row_of_label[label] = first_row + len(labels) - 1 - int(matches[::-1].argmax())
