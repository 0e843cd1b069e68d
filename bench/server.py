"""The example server under wrk, on loopback: while the ranking example trains and publishes, and after it has stopped.

The trainer, the server and wrk all run on this machine, and compete for its cores.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np

# Sends each line of a file in turn. wrk leaves a request that timed out out of the latencies, so that is a failure too.
SCRIPT = """
local requests, sent = {}, 0
function init(args)
  for body in io.lines(args[1]) do table.insert(requests, wrk.format("POST", nil, nil, body)) end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests, errors.connect + errors.read + errors.write + errors.status + errors.timeout,
        summary.duration, latency:percentile(50), latency:percentile(99))
end
"""


def bodies(rows: int, count: int = 500) -> Iterator[str]:
    """Requests with the columns of the generated log, and values that are as skewed as its own."""
    random = np.random.default_rng(0)

    def row() -> dict[str, Any]:
        numbers = {name: round(random.normal(), 3) for name in ("price", "position", "age", "hour")}
        lengths = {"user": 1, "item": 1, "seller": 1, "query": 2, "history": 4}
        return numbers | {name: random.zipf(1.15, length).tolist() for name, length in lengths.items()}

    return (json.dumps({"rows": [row() for _ in range(rows)]}) for _ in range(count))


@contextmanager
def running(log: Path, example: str, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", f"hotrow.examples.{example}", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_address(folder: Path, *processes: subprocess.Popen[bytes]) -> str:
    while not (address := re.search(r"http://127\.0\.0\.1:\d+", (folder / "server.log").read_text())):
        if any(process.poll() is not None for process in processes):
            sys.exit("".join(log.read_text() for log in folder.glob("*.log")))
        time.sleep(0.1)
    return address[0]


def measure(label: str, address: str, folder: Path, seconds: int) -> None:
    def version() -> int:
        return httpx.get(f"{address}/healthz", trust_env=False).json()["version"]

    (folder / "script.lua").write_text(SCRIPT)
    for rows, connections in (1, 1), (1, 8), (100, 1), (100, 8):
        (folder / "bodies").write_text("\n".join(bodies(rows)))
        first = version()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-s", "script.lua", f"{address}/score", "bodies"]
        printed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
        requests, failed, microseconds, median, p99 = map(float, printed.splitlines()[-1].split())
        print(
            f"{label}, {rows:3} rows, {connections} connections: {version() - first:3} new versions, "
            f"{failed:.0f} of {requests:6,.0f} failed, {requests / microseconds * 1e6:6,.0f} requests/s, "
            f"median {median / 1e3:5.1f} ms, p99 {p99 / 1e3:5.1f} ms",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server", description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="for each line")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed")
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} before the start")
    with tempfile.TemporaryDirectory(prefix="hotrow-") as temporary:
        url = (folder := Path(temporary)) / "published"
        training = "--epochs", 10_000, "--path", folder / "run", "--publish", url
        with (
            running(folder / "trainer.log", "ranking", *training) as trainer,
            running(folder / "server.log", "serve", url, "--port", 0) as server,
        ):
            address = wait_for_address(folder, trainer, server)
            measure("training", address, folder, options.seconds)
            trainer.kill()
            measure(" stopped", address, folder, options.seconds)


if __name__ == "__main__":
    main()
