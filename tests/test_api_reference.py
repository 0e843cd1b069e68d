"""docs/api.md lists every public name."""

import inspect
import pkgutil
import re
from pathlib import Path

import hotrow as hr

ROOT = Path(__file__).parents[1]
LISTED = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
EXPORTED = [f"hotrow.{name}" for name in (*hr.__all__, "optimize", *(f"nn.{name}" for name in hr.nn.__all__))]
# These have no underscore because hotrow's other modules use them, or torch does.
NOT_FOR_USERS = {"absent_range", "ages", "extra_repr", "with_activation", "words_like"}
# hr.Embeddings describes the torch module's members of the same name, except for these.
DIFFERENT_IN_TORCH = {"follow", "lookup_features", "open", "read_rows"}


def members(kind):
    """The public methods and properties that a class defines itself."""
    defined = {name for name, each in vars(kind).items() if inspect.isroutine(each) or isinstance(each, property)}
    return {name for name in defined if name == "__call__" or not name.startswith("_")} - NOT_FOR_USERS


def members_to_list(kind):
    if kind is hr.nn.Embeddings:
        return members(kind) - members(hr.Embeddings) | DIFFERENT_IN_TORCH
    if kind is hr.nn.ShardedEmbeddings:
        return members(kind) - members(hr.nn.Embeddings) | {"open"}
    return members(kind) - {"forward"}  # the others' is torch's


def test_the_page_lists_each_public_name_once():
    classes = {name: kind for name in EXPORTED if inspect.isclass(kind := pkgutil.resolve_name(name))}
    methods = [f"{name}.{member}" for name, kind in classes.items() for member in members_to_list(kind)]
    assert sorted(LISTED) == sorted(EXPORTED + methods)


def test_the_sites_navigation_has_every_page():
    navigation = re.search(r"^nav:\n((?: .*\n)+)", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)[1]
    assert sorted(re.findall(r"[\w-]+\.md", navigation)) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))
