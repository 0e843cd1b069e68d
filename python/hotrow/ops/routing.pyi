from typing import Any

ON_CPU: int
RECORDED_ON_CPU: int
RECORDED: int
TRACED: int
ELSEWHERE: int

def route(arguments: tuple[Any, ...]) -> int: ...
