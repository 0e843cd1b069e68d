"""A model of a directory's whole life, which knows what each reopening must give."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow as hr
from tests.storage.programs import play
from tests.store.counting import count_at, make

CALLS = ["step", "step", "checkpoint", "keep", "restore", "restore id", "release", "save", "load"]
MODULE_CALLS = [*CALLS, "state_dict", "load_state_dict"]


class Model:
    """The rules of docs/checkpoints.md, on the number of steps that the rows have had."""

    def __init__(self):
        self.on_disk, self.copy, self.last_id = 0, None, 0
        self.checkpoints = {}  # by id: the count, and whether it is kept

    def open(self):
        self.count, self.state_dict, self.last_change = self.on_disk, None, None

    def commit(self):
        self.on_disk, self.last_change = self.count, None

    def replace(self, count, change):
        if self.last_change == "step":
            self.commit()
        self.count, self.last_change = count, change

    def call(self, name, choice):
        """Returns the call for the tables, or None where there is nothing to make it on."""
        ids = list(self.checkpoints)
        if name == "step":
            self.count, self.last_change = self.count + 1, "step"
        elif name in ("checkpoint", "keep"):
            self.last_id += 1
            self.checkpoints[self.last_id] = self.count, name == "keep"
            for id in ids[:-1]:
                if not self.checkpoints[id][1]:
                    del self.checkpoints[id]
            self.commit()
            return ["checkpoint", name == "keep"]
        elif name == "save":
            self.copy = self.count
        elif name == "state_dict":
            self.state_dict = self.count
        elif name == "load" and self.copy is not None:
            self.replace(self.copy, "load")
        elif name == "load_state_dict" and self.state_dict is not None:
            self.replace(self.state_dict, "load" if self.last_change == "load" or not self.count else "look")
        elif name.startswith("load") or not ids:
            return None
        elif name == "release":
            del self.checkpoints[id := ids[choice % len(ids)]]
            return ["release", id]
        elif name == "restore":
            self.count, self.last_change = self.checkpoints[ids[-1]][0], "look"
            return ["restore", None]
        else:
            self.replace(self.checkpoints[id := ids[choice % len(ids)]][0], "look")
            return ["restore", id]
        return [name]

    def run(self, steps, ending):
        self.open()
        calls, counts = [], [self.count]
        for step in steps:
            if call := self.call(*step):
                calls.append(call)
                counts.append(self.count)
        kept = {"close": ("step", "load"), "drop": ("step",), "exit": ("step",)}
        if self.last_change in kept.get(ending, ()):
            self.commit()
        return calls, [counts, list(self.checkpoints)]


def lives(calls, *endings):
    steps = st.lists(st.tuples(st.sampled_from(calls), st.integers(0, 5)), min_size=2, max_size=9)
    return st.lists(st.tuples(steps, st.sampled_from(endings)), min_size=2, max_size=4)


def check(life, run):
    model = Model()
    with tempfile.TemporaryDirectory() as directory:
        for steps, ending in life:
            calls, expected = model.run(steps, ending)
            assert list(run(directory, calls, ending)) == expected
            assert count_at(Path(directory, "tables")) == model.on_disk


@pytest.fixture(scope="module")
def in_a_process():
    command, pipe = [sys.executable, "-m", "tests.storage.programs"], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True) as server:

        def run(*program):
            print(json.dumps(program), file=server.stdin, flush=True)
            (result,) = iter(server.stdout.readline, "ended\n")
            return json.loads(result)

        yield run


@given(lives(CALLS, "close", "drop", "exit", "exception", "kill"))
def test_every_reopening_gives_what_the_model_says(in_a_process, life):
    check(life, in_a_process)


def as_a_module(kind, directory, calls, ending):
    emb = make(Path(directory, "tables"), kind)
    result = play(emb, directory, calls)
    if ending != "drop":
        emb.__exit__(None, ZeroDivisionError() if ending == "exception" else None, None)
    return result


@given(lives(MODULE_CALLS, "close", "drop", "exception"))
def test_so_it_does_for_a_module(life):
    check(life, partial(as_a_module, hr.nn.Embeddings))


@settings(max_examples=settings().max_examples // 2)
@given(lives(MODULE_CALLS, "close", "drop", "exception"))
def test_so_it_does_for_sharded_tables(two_ranks, life):
    check(life, lambda *program: two_ranks(as_a_module, hr.nn.ShardedEmbeddings, *program)[1])
