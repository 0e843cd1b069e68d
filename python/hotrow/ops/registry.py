"""The list of operators, which each joins as it is made, and from which `library` registers them with torch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Registered(Protocol):
    name: str
    save: Callable[[Any, Sequence[Any], Any], None]
    backward: Callable[..., tuple[Any, ...]]


OPERATORS: list[Registered] = []
