"""Runs every test, the shared ones on the emulated GPU too, and the kernels' on each other instruction set.

A process has one back end and one instruction set, so each is a pytest run of its own, with a report in build/reports.
Other options go to every run.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hotrow.cpu.runtime.machine import instruction_sets

ROOT = Path(__file__).resolve().parents[1]
SHARED_WITH_GPU = [
    *("tests/attention", "tests/dense", "tests/jagged", "tests/normalization", "tests/retrieval"),
    *("tests/embeddings", "tests/cache", "tests/store/test_persistence.py", "tests/store/test_exchange.py"),
    "tests/storage/test_every_storage.py::TestStorage::test_in_one_process",
]
# Runs share the cores, so a thread that spins while it waits would only hold up the others.
ENVIRONMENT = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", **os.environ}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")]))


def run(name, arguments, *, live=False, yielding=False, **variables):
    """The finished process. Unless the run is `live`, its output is held back in `stdout`.

    A `yielding` run takes the time in which the others wait for the disk or for their own processes.
    """
    report = [f"--junitxml=build/reports/{name}.xml", f"--junit-prefix={name}"]
    command = [*["nice", "-n", "19"] * yielding, sys.executable, "-m", "pytest", "-q", *report, *arguments]
    output = {} if live else {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=ROOT, env=ENVIRONMENT | variables, **output)


def main():
    parser = argparse.ArgumentParser("python -m tests", description=__doc__, allow_abbrev=False)
    parser.add_argument("--cpu-only", action="store_true", help="leave out tests/gpu and the emulated run")
    chosen, options = parser.parse_known_args()
    workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
    # Only the first run is long enough to repay starting workers. The others go beside it.
    with ThreadPoolExecutor(3) as pool:
        runs = {}
        everything = [*workers, *(["--ignore=tests/gpu"] if chosen.cpu_only else [])]
        runs["all"] = pool.submit(run, "all", [*everything, *options], live=True)
        if not chosen.cpu_only:
            runs["emulated"] = pool.submit(run, "emulated", ["--backend=emulated", *SHARED_WITH_GPU, *options])
        marked = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.kernels" in file.read_text()]
        for name in instruction_sets[:-1]:
            runs[name] = pool.submit(run, name, ["-m", "kernels", *marked, *options], yielding=True, HOTROW_ISA=name)
    for name, result in runs.items():
        if printed := result.result().stdout:
            print(f"\n{name}:\n{printed}", end="")
    if failed := [name for name, result in runs.items() if result.result().returncode]:
        sys.exit(f"\nFailed runs: {', '.join(failed)}")


if __name__ == "__main__":
    main()
