"""docs/api.md lists every public name, each has a docstring of its own, and their examples are right."""

import ast
import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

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


def test_each_name_has_a_docstring_of_its_own():
    texts = {name: pkgutil.resolve_name(name).__doc__ or "" for name in LISTED}
    # A dataclass without one gets its signature, which ends in no full stop.
    assert [name for name, text in texts.items() if not text.partition("\n")[0].endswith(".")] == []


def test_the_documented_arguments_exist():
    for name in LISTED:
        if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(each := pkgutil.resolve_name(name)), re.M):
            documented = set(re.findall(r"^    \**(\w+):", section[1], re.MULTILINE))
            assert documented and documented <= inspect.signature(each).parameters.keys(), name


def test_no_module_hides_an_exported_function():
    """The site reads the source, and takes `from package import name` for the module if there is one of that name."""
    for package in hr, hr.nn:
        for node in ast.walk(ast.parse(inspect.getsource(package))):
            if isinstance(node, ast.ImportFrom):
                for name in {alias.name for alias in node.names} & {*package.__all__}:
                    assert not ROOT.joinpath("python", *node.module.split("."), f"{name}.py").exists(), name


def test_help_describes_the_torch_modules_shared_members():
    for name in members(hr.Embeddings) - DIFFERENT_IN_TORCH - {"lookup"}:
        assert getattr(hr.nn.Embeddings, name).__doc__ == getattr(hr.Embeddings, name).__doc__, name
    for name in members(hr.nn.ShardedEmbeddings):
        assert getattr(hr.nn.ShardedEmbeddings, name).__doc__, name


@pytest.mark.parametrize("name", [name for name in hr.__all__ if inspect.isbuiltin(getattr(hr, name))])
def test_a_compiled_functions_stub_has_its_docstring(name):
    function = getattr(hr, name)
    stub = ast.parse((ROOT / "python" / f"{function.__module__.replace('.', '/')}.pyi").read_text())
    (declared,) = [node for node in stub.body if getattr(node, "name", None) == name]
    assert ast.get_docstring(declared) == inspect.getdoc(function)


@pytest.mark.parametrize("name", [name for name in LISTED if ">>>" in (pkgutil.resolve_name(name).__doc__ or "")])
def test_the_example_is_right(name):
    text = pkgutil.resolve_name(name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {"hr": hr, "np": np}, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_the_sites_navigation_has_every_page():
    navigation = re.search(r"^nav:\n((?: .*\n)+)", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)[1]
    assert sorted(re.findall(r"[\w-]+\.md", navigation)) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))
