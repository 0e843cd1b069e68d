from collections.abc import Callable
from typing import Any, TypeVar, final

_Result = TypeVar("_Result")

@final
class Gate:
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def read(self, function: Callable[..., _Result], *arguments: Any) -> _Result: ...
