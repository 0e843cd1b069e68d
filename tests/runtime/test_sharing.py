"""The default thread count under a CPU quota, and beside other threads that want the same cores."""

import os
from functools import partial

import pytest
import torch

import hotrow as hr
from hotrow.cpu.runtime import threads
from hotrow.cpu.runtime.parking import team_to_park
from hotrow.cpu.runtime.quota import counts_over_quota, quota_cpus
from tests.support import run_python

MS = 1_000_000


def version_1(folder, quota, period=100_000):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": period}


def write_machine(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 50000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, None),
        ("0::/a/b/c", {"a/b/c/cpu.max": "800000 100000", "a/b/cpu.max": "max 100000", "a/cpu.max": "30000 10000"}, 3),
        ("0::/a", {"a/cpu.max": "300000 100000", "b/cpu.max": "100000 100000"}, 3),
        ("3:cpuset:/b\n2:cpu,cpuacct:/a\n0::/", version_1("a", 200_000) | version_1("b", 100_000), 2),
        ("2:cpuacct,cpu:/a/b", version_1("a/b", -1) | version_1("a", 150_000, 50_000) | version_1(".", -1), 3),
        ("2:cpu:/docker/1f", version_1(".", 500_000), 5),
        ("2:cpu:/docker/1f/service", version_1(".", 500_000) | version_1("service", 200_000), 2),
        ("2:cpu:/", version_1(".", -1), None),
        (None, {}, None),
    ],
)
def test_the_quota_is_the_least_of_the_groups(groups, files, expected, tmp_path):
    write_machine(tmp_path, groups, files)
    assert quota_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("torch_count", "variable", "ours", "expected"),
    [
        *((16, None, None, 3), (8, None, None, 3)),  # a thread for each CPU, or for each core
        *((6, None, None, 6), (2, None, None, 2), (8, None, 8, 8)),
        *((8, "OMP_NUM_THREADS", None, 8), (8, "MKL_NUM_THREADS", None, 8)),
    ],
)
def test_a_quota_caps_only_a_count_that_nobody_chose(torch_count, variable, ours, expected, tmp_path, monkeypatch):
    write_machine(tmp_path, "0::/", {"cpu.max": "300000 100000"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {variable: "8"} if variable else {})
        patch.setattr(os, "cpu_count", lambda: 16)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
        patch.setattr(torch, "get_num_threads", lambda: torch_count)
        patch.setattr(threads, "counts_over_quota", partial(counts_over_quota, tmp_path))
        hr.set_num_threads(None)
        hr.set_num_threads(ours)
        assert hr.get_num_threads() == expected


def simulate(limit, most, free_cores, start, end):
    """Loops of 100 us, which lose a time slice if the team outnumbers the free cores. Returns each one's team."""
    teams, now, worked = [], start, 0
    while now < end:
        teams.append(team := limit.allowed(most, now))
        now, worked = now + MS // 10, worked + MS // 10
        if team > free_cores:
            now += 4 * MS
            limit.note_stalls(most, now, 4 * MS, worked, 1 - free_cores / team)
            worked = 0
    return teams


@pytest.mark.parametrize(("most", "free_cores"), [(2, 1), (3, 1), (8, 4), (16, 15), (64, 5)])
def test_teams_fit_the_free_cores_and_return_when_all_are_free(most, free_cores):
    limit = threads.TeamLimit()
    teams = simulate(limit, most, free_cores, 0, 5000 * MS)
    assert len(teams) > 48_000 and min(teams) == free_cores  # of 50,000 without stalls
    assert set(simulate(limit, most, most, 5000 * MS, 6500 * MS)[-3000:]) == {most}


@pytest.mark.parametrize(("apart", "worked"), [(1000 * MS, 0), (20 * MS, 14 * MS)], ids=["rare", "repaid"])
def test_stalls_that_cost_little_change_nothing(apart, worked):
    limit = threads.TeamLimit()
    for now in range(apart, 1000 * apart, apart):
        limit.note_stalls(8, now, 6 * MS, worked, 0.5)
        assert limit.allowed(8, now) == 8


def test_a_team_on_one_core_shrinks_unless_its_size_was_set():
    code = """
    import os, time, numpy as np, hotrow as hr
    from hotrow.cpu.runtime.threads import usable_threads
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    a = np.sin(np.arange(160 * 160, dtype=np.float32)).reshape(160, 160)
    first = hr.matmul(a, a)
    while usable_threads() == 2:
        assert (hr.matmul(a, a) == first).all()
    assert hr.get_num_threads() == 2 and (hr.matmul(a, a) == first).all()
    time.sleep(0.1)
    assert usable_threads() == 2
    hr.set_num_threads(2)
    for _ in range(10):
        assert (hr.matmul(a, a) == first).all() and usable_threads() == 2
    """
    run_python(code=code, timeout=120, OMP_NUM_THREADS="2", OMP_WAIT_POLICY="active")


@pytest.mark.parametrize(
    ("torch_threads", "cpus", "most_threads", "variable", "expected"),
    [
        *((2, 2, "max", None, 2), (256, 256, 4096, None, 2), (8, 16, "max", None, 10)),
        *((4, 256, "max", None, 0), (17, 16, "max", None, 0), (8, 8, 100, None, 0)),
        *((2, 2, "max", "OMP_WAIT_POLICY", 0), (2, 2, "max", "GOMP_SPINCOUNT", 0)),
    ],
)
def test_a_parked_team_is_small_and_safe(torch_threads, cpus, most_threads, variable, expected, tmp_path, monkeypatch):
    files = {"a/pids.max": most_threads, "a/pids.current": 40, "a/b/pids.max": "max", "a/b/pids.current": 10}
    write_machine(tmp_path, "0::/a/b", files)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {variable: "1"} if variable else {})
        assert team_to_park(torch_threads, cpus, tmp_path) == expected


def test_one_team_is_parked_while_ours_are_shrunk_and_a_fork_or_an_exit_does_not_mind():
    code = """
    import os, time, types, numpy as np, hotrow as hr
    from hotrow.cpu.runtime import threads
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    threads.loaded_torch = lambda: types.SimpleNamespace(get_num_threads=lambda: 2)
    threads.team_to_park = lambda *_: 3
    a = np.ones((160, 160), np.float32)
    hr.set_num_threads(2)
    hr.matmul(a, a)
    hr.set_num_threads(None)
    count = lambda: len(os.listdir("/proc/self/task"))
    before = count()
    while count() < before + 3:
        hr.matmul(a, a)
    if not (child := os.fork()):
        os._exit(0 if (hr.matmul(a, a) == 160).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    while count() > before:
        time.sleep(0.05)
    while count() == before:
        hr.matmul(a, a)
    """
    run_python(code=code, timeout=120, OMP_WAIT_POLICY="active")
