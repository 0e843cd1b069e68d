import re
from pathlib import Path

import pytest

import hotrow as hr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


# A page whose code starts with its imports is a whole program. The others show fragments.
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).startswith("import")], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(code_of(page), page, "exec"), names)
    assert names["hr"] is hr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_index_lists_every_public_name():
    listed = set(re.findall(r"`hr\.([\w.]+)`", (ROOT / "docs" / "api.md").read_text()))
    assert {*hr.__all__, *(f"nn.{name}" for name in hr.nn.__all__)} <= listed
