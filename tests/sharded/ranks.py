"""Real processes in one gloo group on loopback, which run functions on request.

They are forked from a server that has imported torch and done nothing else, so starting some takes little time.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 120
TORCHRUN_OPTIONS = ["--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN_OPTIONS += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["hotrow.nn", "torch._dynamo", "pytest"])


def _serve(rank, ranks, rendezvous, timeout, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1 + rank % 2)
    warnings.simplefilter("error", RuntimeWarning)
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=timeout), ranks, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def _launch(script):
    from torch.distributed import run

    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    run.main([*TORCHRUN_OPTIONS, "--start-method", "fork", "--run-path", script])


def torchrun(script):
    """Runs the script under torchrun on two ranks, which must succeed."""
    (launcher := _context.Process(target=_launch, args=[os.path.abspath(script)])).start()
    launcher.join(PATIENCE)
    launcher.terminate()
    assert launcher.exitcode == 0


class Ranks:
    def __init__(self, count, timeout=PATIENCE):
        self.count, self._directory = count, tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = _context.Pipe()
            arguments = rank, count, f"{self._directory.name}/store", timeout, theirs
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *arguments):
        """For each rank: True and its result, False and its traceback, or None and its exit code."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        outcomes = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            ready = wait(waiting, PATIENCE)
            assert ready, "a rank hangs"
            process = self._processes[self._pipes.index(ready[0])]
            try:
                outcomes[ready[0]] = ready[0].recv()
            except EOFError:
                process.join()
                outcomes[ready[0]] = None, process.exitcode
            if not outcomes[ready[0]][0]:
                process.kill()  # as a program would end, which the others then notice
        return [outcomes[pipe] for pipe in self._pipes]

    def __call__(self, function, *arguments):
        """Each rank's result."""
        outcomes = self.outcomes(function, *arguments)
        if failures := [f"rank {rank}: {text}" for rank, (fine, text) in enumerate(outcomes) if not fine]:
            self.close()
            raise AssertionError("\n".join(failures))
        return [result for _, result in outcomes]

    @property
    def alive(self):
        return all(process.is_alive() for process in self._processes)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
