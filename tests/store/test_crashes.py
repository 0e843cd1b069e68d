"""Short, seeded runs of the long tests, and a kill with DataLoader workers alive."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import hotrow as hr
from tests.store.fuzz import fuzz
from tests.store.training import contents, make, train

ROOT = Path(__file__).parents[2]


def test_kills_at_random_moments():
    command = [sys.executable, "-m", "tests.store.kill", "--kills", "25"]
    assert subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.startswith(b"25 kills")


def test_mutated_stores_are_refused_or_served():
    outcomes = fuzz(seed=0, rounds=400)
    assert outcomes["accepted"] and outcomes["the segment's keys are damaged"] and outcomes["the manifest is malformed"]


def test_data_loader_workers_do_not_keep_the_lock(tmp_path):
    code = """
        import os, signal, sys, torch
        from tests.store.training import make, train

        class Lingering(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield os.getpid()
                signal.pause()

        emb = train(make(sys.argv[1]), 0, 3)
        loader = iter(torch.utils.data.DataLoader(Lingering(), None, num_workers=2, multiprocessing_context="fork"))
        workers = next(loader), next(loader)
        train(emb, 3, 6).checkpoint(b"six")
        train(emb, 6, 9)
        print(*workers, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
        workers = [int(pid) for pid in trainer.stdout.readline().split()]
    try:
        assert (trainer.returncode, len(workers)) == (-signal.SIGKILL, 2)
        with hr.Embeddings.open(tmp_path, cache_bytes=1 << 20) as emb:
            assert contents(emb) == contents(train(make(), 0, 6))
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)  # raises if it was not alive


@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_leaves_the_tables_usable(tmp_path, seed):
    def interrupt(*_):
        raise KeyboardInterrupt

    rng, emb, expected = random.Random(seed), train(make(tmp_path / "tables"), 0, 4), contents(train(make(), 0, 4))
    kept = emb.checkpoint(keep=True)
    emb.save(tmp_path / "copy")
    calls = [emb.checkpoint, lambda: emb.restore(kept), lambda: emb.load(tmp_path / "copy")]
    calls.append(lambda: emb.save(tmp_path / "copy"))
    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for call in calls * 4:
            # Python swallows an interrupt that lands in a finalizer, so the loop must end by itself too.
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + rng.random() * 0.004)
                for _ in range(20):
                    call()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert contents(emb) == expected
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    emb.close()
    assert contents(make(tmp_path / "tables")) == contents(make(tmp_path / "copy")) == expected
