"""A program that ends well keeps its training, whether or not it closes its tables."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import hotrow as hr
from tests.store.counting import count_at, make, step

ROOT = Path(__file__).parents[2]
PROGRAM = """
import atexit, code, multiprocessing, sys, threading
from tests.store.counting import make, step

def train(kept=[]):
    emb = make(sys.argv[1])
    step(emb, 20).checkpoint()
    kept.append(step(emb, 30))
    return emb

def fail():
    emb = train([])
    1 / 0

def fail_twice():
    train()
    multiprocessing.util.Finalize(None, threading.Timer(0.05, atexit._run_exitfuncs).start, exitpriority=-1)
    1 / 0

def show_an_error():
    (console := code.InteractiveConsole()).write = len
    console.push("1 / 0")

def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
"""
ENDINGS = {
    "at its last line": ("train()", 50),
    "by dropping the tables": ("train([]); __import__('os')._exit(0)", 50),
    "by sys.exit": ("train(); sys.exit()", 50),
    "by sys.exit in a with block": ("with train(): sys.exit(0)", 50),
    "in a handler of its own": ("atexit.register(step, train(), 5)", 55),
    "in a child process": ("in_a_child(train)", 50),
    "by dropping tables that had a pipeline": ("list(train([]).pipeline([])); __import__('os')._exit(0)", 50),
    "after an error that a console showed": ("train(); show_an_error()", 50),
    "by an exception in a child that runs atexit too": ("in_a_child(fail_twice)", 20),
    "by an exception": ("fail()", 20),
    "by Ctrl-C": ("train(); raise KeyboardInterrupt", 20),
    "by a failure in a with block": ("with train(): sys.exit('failed')", 20),
    "by an exception in a child process": ("in_a_child(fail)", 20),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_that_ends(tmp_path, ending):
    code, expected = ENDINGS[ending]
    done = subprocess.run([sys.executable, "-c", PROGRAM + code, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert (count_at(tmp_path), done.stderr == "") == (expected, expected > 20), done.stderr


def test_an_error_at_the_prompt_is_no_ending(tmp_path):
    lines = PROGRAM + "\nemb = train()\n1 / 0\n"
    subprocess.run([sys.executable, "-i", "-", tmp_path], cwd=ROOT, input=lines, capture_output=True, text=True)
    assert count_at(tmp_path) == 50


def test_a_loop_that_would_start_again_on_trained_rows_is_told(tmp_path):
    step(make(tmp_path)).close()
    with pytest.warns(UserWarning, match="no checkpoint, but has rows from an earlier run"):
        assert make(tmp_path).checkpoints() == []


def test_a_copy_that_was_only_opened_may_still_be_replaced(tmp_path):
    step(make(None)).save(tmp_path)
    hr.Embeddings.open(tmp_path)
    step(make(None), 2).save(tmp_path)
    assert count_at(tmp_path) == 2


@pytest.mark.parametrize("stops", [[50], [50, 70], [150], [100, 101, 250]], ids=str)
def test_the_loop_in_the_docs_resumes_from_a_clean_stop_anywhere(tmp_path, monkeypatch, stops):
    loop = re.search(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.DOTALL)[1]

    def rows(directory, stops):
        directory.mkdir()
        monkeypatch.chdir(directory)
        for stop in *stops, 0:
            exec(f"{loop}        if step == {stop}:\n            break\n", {})
        return hr.Embeddings.open("run/tables", read_only=True).read_rows(0, range(302)).tobytes()

    assert rows(tmp_path / "stopped", stops) == rows(tmp_path / "whole", [])
