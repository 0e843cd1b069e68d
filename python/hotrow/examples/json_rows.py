"""Checks the rows of a JSON request, and turns them into what the same rows would give in a file."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import hotrow as hr
from hotrow.examples import click_log
from hotrow.examples.cells import split_cells
from hotrow.examples.files import BadInput

MOST_ROWS = 1000
MOST_VALUES = 1000  # in one field of one row


def _is_number(value: Any) -> bool:
    """Not a bool, a NaN, an infinity, or an integer too large for a float."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _number(value: Any, field: str) -> float:
    if not (value is None or _is_number(value)):
        raise BadInput(f"{field} must be a finite number or null")
    return value or 0


def _cell(value: Any, field: str) -> str:
    """The text that a file would hold."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str | None) or _is_number(each) for each in values):
        raise BadInput(f"{field} must be text, a finite number, null, or a list of those")
    cell = "|".join("" if each is None else str(each) for each in values)
    if cell.count("|") >= MOST_VALUES:
        raise BadInput(f"{field} may have at most {MOST_VALUES} values")
    try:
        cell.encode()
    except UnicodeError:
        raise BadInput(f"{field} is not valid Unicode") from None
    return cell


def _check_fields(given: Any, names: Sequence[str], where: str) -> None:
    if not isinstance(given, dict):
        raise BadInput(f"{where} must be an object with the fields {list(names)}")
    for name in given.keys() - names:
        raise BadInput(f"{where} has the unknown field {name[:100]!r}; its fields are {list(names)}")
    for name in names:
        if name not in given:
            raise BadInput(f"{where} lacks the field {name!r}")


def parse(body: bytes) -> list[Any]:
    """The rows of `{"rows": [...]}`."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the body is not JSON: {error}") from None
    _check_fields(request, ["rows"], "the body")
    if not (isinstance(rows := request["rows"], list) and 1 <= len(rows) <= MOST_ROWS):
        raise BadInput(f"rows must be a list of 1 to {MOST_ROWS} objects")
    return rows


def features(rows: Sequence[Any], numeric: Sequence[str], categorical: Sequence[str]) -> tuple[np.ndarray, hr.Batch]:
    """The arguments of a `Scorer`."""
    for n, row in enumerate(rows):
        _check_fields(row, [*numeric, *categorical], f"rows[{n}]")
    numbers = [[_number(row[name], f"rows[{n}].{name}") for name in numeric] for n, row in enumerate(rows)]
    # A `Batch` holds all the bags of the first table, then all those of the second, and so on.
    bags = split_cells([_cell(row[name], f"rows[{n}].{name}") for name in categorical for n, row in enumerate(rows)])
    ids = click_log.hashed([value for bag in bags for value in bag])
    offsets = hr.lengths_to_offsets(np.array([len(bag) for bag in bags]))
    return click_log.scaled(np.array(numbers, np.float64)), hr.Batch(ids, offsets)
