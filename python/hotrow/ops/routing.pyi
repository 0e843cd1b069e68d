from typing import Any

ON_CPU: int
RECORDED_ON_CPU: int
ON_GPU: int
RECORDED_ON_GPU: int
TRACED: int
ELSEWHERE: int

def route(arguments: tuple[Any, ...]) -> int: ...
