import sys

import pytest

from hotrow.examples import console


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example with a command line, and returns the lines that it printed."""

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        console.run(example.main)
        printed = capsys.readouterr()
        run.progress = printed.err
        return printed.out.splitlines()

    return run
