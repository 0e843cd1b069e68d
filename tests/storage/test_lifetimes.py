"""A model of a directory's whole life, which knows what each reopening must give."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow as hr
from tests.storage.programs import play
from tests.store.counting import count_at, make

CALLS = ["step", "step", "checkpoint", "keep", "state_dict", "restore", "restore id", "release", "save", "load"]


class Model:
    """The rules of docs/checkpoints.md, on the number of steps that the rows have had."""

    def __init__(self):
        self.on_disk, self.copy, self.last_id = 0, None, 0
        self.checkpoints = {}  # by id: the count, and whether "checkpoint", "keep" or "state_dict" made it

    def open(self):
        self.count, self.written, self.looking_back = self.on_disk, False, False

    def own_ids(self):
        return [id for id, (_, how) in self.checkpoints.items() if how != "state_dict"]

    def commit(self):
        self.on_disk, self.written, self.looking_back = self.count, False, False

    def write(self, count):
        self.count, self.written, self.looking_back = count, True, False

    def call(self, name, choice):
        """Returns the call for the tables, or None where there is nothing to make it on."""
        ids = list(self.checkpoints)
        if name == "step":
            self.write(self.count + 1)
        elif name in ("checkpoint", "keep", "state_dict"):
            self.last_id += 1
            self.checkpoints[self.last_id] = self.count, name
            for id in self.own_ids()[:-2]:
                if self.checkpoints[id][1] == "checkpoint":
                    del self.checkpoints[id]
            if not (name == "state_dict" and self.looking_back):
                self.commit()
            return [name] if name == "state_dict" else ["checkpoint", name == "keep"]
        elif name == "save":
            self.copy = self.count
        elif name == "load" and self.copy is not None:
            if self.written:
                self.commit()
            self.count, self.looking_back = self.copy, False
        elif name == "load" or not ids:
            return None
        elif name == "release":
            del self.checkpoints[id := ids[choice % len(ids)]]
            return ["release", id]
        else:
            id = None if name == "restore" else ids[choice % len(ids)]
            if self.written and id is not None:
                self.commit()
            self.count = self.checkpoints[id or (self.own_ids() or ids)[-1]][0]
            self.written, self.looking_back = False, True
            return ["restore", id]
        return [name]

    def run(self, steps, ending):
        self.open()
        calls, counts = [], [self.count]
        for step in steps:
            if call := self.call(*step):
                calls.append(call)
                counts.append(self.count)
        if (self.written and ending in ("drop", "exit")) or (ending == "close" and not self.looking_back):
            self.commit()
        return calls, [counts, list(self.checkpoints)]


def lives(*endings):
    steps = st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 5)), min_size=2, max_size=9)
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


@given(lives("close", "drop", "exit", "exception", "kill"))
def test_every_reopening_gives_what_the_model_says(in_a_process, life):
    check(life, in_a_process)


def on_a_rank(directory, calls, ending):
    emb = make(Path(directory, "tables"), hr.nn.ShardedEmbeddings)
    result = play(emb, directory, calls)
    if ending != "drop":
        emb.__exit__(None, ZeroDivisionError() if ending == "exception" else None, None)
    return result


@settings(max_examples=settings().max_examples // 2)
@given(lives("close", "drop", "exception"))
def test_so_it_does_for_sharded_tables(two_ranks, life):
    check(life, lambda *program: two_ranks(on_a_rank, *program)[1])
