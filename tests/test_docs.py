"""A page's Python blocks are one program, and the examples' command lines work as they are printed."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from starlette.testclient import TestClient

import hotrow as hr
from hotrow.examples import console, serve
from tests.sharded.ranks import torchrun

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(block for block in blocks(page, "python") if not block.startswith(">>>"))
    for library in re.findall(r"^import (torchrec|lightning|transformers)$", code, re.MULTILINE):
        pytest.importorskip(library)
    if '"cuda"' in code:
        request.getfixturevalue("gpu")
    if "init_process_group" in code:
        Path("page.py").write_text(code)
        torchrun("page.py")
    else:
        exec(compile(code, page, "exec"), {})
    sessions = "\n".join(block for block in blocks(page, "python") if block.startswith(">>>"))
    doctest.DebugRunner(verbose=False).run(
        doctest.DocTestParser().get_doctest(sessions, {"hr": hr}, page.name, None, 0)
    )


def commands(page, start):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line.partition(">")[0], comments=True) for line in lines if line.startswith(start)]


def test_the_examples_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).integers(0, 20, (300, 40))
    rows[:, 0] %= 2
    np.savetxt("day_0", rows, "%d", "\t")
    clicks = {"header": "label,clicked,price,position,item", "comments": ""}
    for name in "clicks.csv", "today.csv":
        np.savetxt(name, rows[:, [0, 0, 1, 2, 3]], "%d", ",", **clicks)
    np.savetxt("purchases.csv", rows[:, 1:4], "%d", ",", header="user,item,timestamp", comments="")
    smaller = {"ranking": ["--samples", "2000"], "next_item": ["--users", "20", "--epochs", "1"], "score": []}
    found = commands(ROOT / "docs" / "examples.md", "python -m hotrow.examples.")
    assert {module.rpartition(".")[2] for _, _, module, *_ in found} == smaller.keys()
    for _, _, module, *arguments in found:
        monkeypatch.setattr(sys, "argv", [module, *arguments, *smaller[module.rpartition(".")[2]]])
        console.run(importlib.import_module(module).main)
        assert re.search(r"[01]\.\d{4}", capsys.readouterr().out)


def test_the_servers_page_leads_to_a_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "server.md"
    (_, _, trainer, *arguments), (*_, url) = commands(page, "python -m hotrow.examples.")
    monkeypatch.setattr(sys, "argv", [trainer, *arguments, "--samples", "2000", "--epochs", "1"])
    console.run(importlib.import_module(trainer).main)
    *_, body = shlex.split(next(block for block in blocks(page, "sh") if block.startswith("curl")))
    with hr.Embeddings.follow(url) as tables, TestClient(serve.Server(tables).app) as client:
        assert 0 < client.post("/score", content=body).json()["scores"][0] < 1


def test_every_make_target_exists():
    targets = {
        target for page in PAGES for target in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.MULTILINE)
    }
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
