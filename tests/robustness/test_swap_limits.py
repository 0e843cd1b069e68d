"""The memory guard counts only the swap that the process's control groups allow."""

import pytest

from hotrow.cpu.runtime.memory import swap_bytes
from tests.support import run_python

HOST = 8 << 20
LIMIT, BOTH = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"


def lay_out(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": f"SwapCached: 0 kB\nSwapTotal:    {HOST // 1024} kB"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": 7000, "memory.swap.max": 0}, 0),
        ("0::/a/b", {"a/b/memory.swap.max": "max", "a/memory.swap.max": 5000}, 5000),
        ("0::/a", {"a/memory.swap.max": "max"}, HOST),
        ("0::/a", {"a/memory.swap.max": 2 * HOST}, HOST),
        ("4:memory:/docker/b", {f"memory/{LIMIT}": 9000, f"memory/{BOTH}": 9000}, 0),
        ("4:memory:/a/b\n0::/", {f"memory/a/b/{LIMIT}": 9000, f"memory/a/{BOTH}": 12000}, 3000),
        ("4:memory:/a", {f"memory/a/{LIMIT}": 9000, f"memory/a/{BOTH}": 9223372036854771712}, HOST),
        ("4:memory:/a", {f"memory/a/{LIMIT}": 9000}, HOST),  # a kernel that does not account for swap
    ],
)
def test_a_container_has_its_own_limit(groups, files, expected, tmp_path):
    lay_out(tmp_path, groups, files)
    assert swap_bytes(tmp_path) == expected


def test_without_proc_there_is_no_swap(tmp_path):
    assert swap_bytes(tmp_path) == 0


@pytest.mark.parametrize("swap", [0, 4 << 20])
def test_the_guard_starts_with_that_limit(swap, tmp_path):
    lay_out(tmp_path, "0::/", {"memory.max": 1 << 29, "memory.swap.max": swap})
    code = """
        import sys
        from pathlib import Path

        read_text = Path.read_text
        Path.read_text = lambda path: read_text(Path(sys.argv[1] + str(path)))
        import hotrow as hr
        from hotrow.cpu.runtime.pool import require_room

        try:
            require_room(1 << 30)
        except MemoryError as error:
            print(error)
    """
    assert f"may hold {(1 << 29) + swap:,}," in run_python(tmp_path, code=code)
