"""Saves and loads the `state_dict` of tables on disk, and reports the most anonymous memory that the process had."""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import hotrow as hr

DIM, CHUNK = 128, 1 << 14


def anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def watched(action: str) -> Iterator[None]:
    sizes, done, start = [anonymous_bytes()], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"{action}: {time.perf_counter() - start:.1f} s, from {sizes[0] / 1e6:.0f} MB to {max(sizes) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.state_dict", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 1e9) // (4 * DIM)

    def make(path: Path) -> hr.nn.Embeddings:
        return hr.nn.Embeddings([hr.Table("t", 2**48, DIM)], path=path, cache_bytes=16 << 20)

    with tempfile.TemporaryDirectory() as name:
        with make(Path(name, "saved")) as tables:
            for ids in torch.arange(rows).split(CHUNK):
                tables.write_rows("t", ids, ids[:, None].float().expand(-1, DIM))
            with watched("state_dict and torch.save"):
                torch.save(tables.state_dict(), Path(name, "file"))
        del tables
        with make(Path(name, "loaded")) as tables:
            with watched("torch.load and load_state_dict"):
                tables.load_state_dict(torch.load(Path(name, "file"), mmap=True))
            ids = torch.randint(rows, (CHUNK,))
            torch.testing.assert_close(tables.read_rows("t", ids)[:, -1], ids.float())


if __name__ == "__main__":
    main()
