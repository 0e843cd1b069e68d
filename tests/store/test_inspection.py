"""`python -m hotrow inspect` and `verify`."""

import re
import shutil
import sys

import pytest

from hotrow.__main__ import main
from tests.store.releases import FIXTURES


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotrow", *map(str, arguments)])
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return status or 0, capsys.readouterr().out

    return run


def test_inspecting(run):
    status, text = run("inspect", FIXTURES / "version2")
    assert status == 0 and "format version 2, seed 11, time 7" in text and "checkpoints: 1 (keep), 2" in text
    assert re.search(r"living +281,474,976,710,656 +2 +float32 +2 +1 +48 B +3 +Ftrl\(lr=0.5\) admit_after=2", text)
    assert "format version 1, sharded over 2 ranks" in run("inspect", FIXTURES / "version1-sharded")[1]
    assert "holds no hotrow tables" in run("inspect", FIXTURES)[0]


@pytest.mark.parametrize("name", ["version1", "version2", "version1-sharded"])
def test_verifying_names_any_damaged_file(run, tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    status, text = run("verify", tmp_path)
    assert status == 0 and text.endswith("none damaged\n")
    for file in filter(lambda file: file.is_file(), list(tmp_path.rglob("*"))):
        sound = file.read_bytes()
        file.write_bytes(bytes([sound[0] ^ 1]) + sound[1:])
        status, text = run("verify", tmp_path)
        assert status and str(file) in f"{status}{text}"
        file.write_bytes(sound)
