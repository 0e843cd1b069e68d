"""Kills a training process at random moments: `python -m tests.store.kill --kills 1000`.

The trainer resumes from its directory, trains through a small cache with admission, expiry, deletions and compaction
running, and checkpoints every few steps. After each kill the tables must open at the last checkpoint that it reported
complete, or at the one that it had begun, with the bits of tables in memory that were never interrupted.
"""

import argparse
import os
import random
import signal
import struct
import tempfile
import time
from collections import Counter
from functools import partial

import hotrow as hr
from tests.store.support import start_child
from tests.store.training import LIVING, TABLES, contents, make, train

STEPS_PER_CHECKPOINT = 3
STARTED, BEGUN, COMPLETED = range(3)
make = partial(make, tables=(*TABLES, LIVING))


def resumed_step(emb):
    return int(emb.restore()) if emb.checkpoints() else 0


def train_forever(path, pipe):
    os.write(pipe, struct.pack("qq", STARTED, 0))
    emb = make(path)
    step = resumed_step(emb)
    while True:
        train(emb, step, step := step + STEPS_PER_CHECKPOINT)
        os.write(pipe, struct.pack("qq", BEGUN, step))
        emb.checkpoint(b"%d" % step)
        os.write(pipe, struct.pack("qq", COMPLETED, step))


def run_and_kill(path, rng):
    """Returns the trainer's reports. Waiting for some first makes the moments fair on a machine of any speed."""
    reading, writing = os.pipe()
    child = start_child(partial(train_forever, path, writing))
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        reports = b"".join(pipe.read(16) for _ in range(rng.randrange(1, 6)))
        time.sleep(rng.random() * rng.choice([0.002, 0.008]))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return list(struct.iter_unpack("qq", reports + pipe.readall()))


def kill_repeatedly(kills, seed):
    hr.set_num_threads(1)
    rng, reference, step, outcomes = random.Random(seed), make(cache_bytes=1 << 24), 0, Counter()
    with tempfile.TemporaryDirectory() as path:
        make(path).close()
        for _ in range(kills):
            reports = run_and_kill(path, rng)
            completed = max([step, *(at for kind, at in reports if kind == COMPLETED)])
            begun = max([step, *(at for kind, at in reports if kind == BEGUN)])
            with hr.Embeddings.open(path, cache_bytes=1 << 20, read_only=True) as emb:
                opened = contents(emb)
                resumed = resumed_step(emb)
            assert resumed in (completed, begun), (resumed, reports)
            assert opened == contents(train(reference, step, resumed)), f"wrong rows at step {resumed}"
            step = resumed
            outcomes[
                "between checkpoints" if begun == completed else "in one that " + ("stood" if step == begun else "fell")
            ] += 1
        newest = max(name for name in os.listdir(path) if name.endswith(".rows"))
        print(
            f"{kills} kills over {step} steps, up to segment {newest}, {len(os.listdir(path))} files left:",
            dict(outcomes),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kill_repeatedly(options.kills, options.seed)
