from typing import final

MAX_THREADS: int

@final
class TeamLimit:
    def allowed(self, most: int, now: int) -> int: ...
    def note_stalls(self, most: int, now: int, stalled: int, worked: int, late_fraction: float) -> None: ...

def get_num_threads() -> int:
    """Returns the most threads that one call uses.

    Unless `set_num_threads` has set it, that is torch's count when torch is loaded, and otherwise OpenMP's. Where that
    count is only their default, a CPU quota caps it. In a forked child it is 1, because OpenMP would hang there.
    """

def set_num_threads(n: int | None) -> None:
    """Sets the most threads that one call uses, for the whole process.

    By default hotrow uses fewer threads while other work needs the cores, but a count that you set holds even then.
    None returns to the default, and reads the CPU quota again.
    """

def usable_threads() -> int: ...
