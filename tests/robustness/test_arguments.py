"""Every public entry point, given one odd argument after another. See judge.py for what passes."""

import inspect
import os

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.robustness import description_entries, function_entries, table_entries
from tests.robustness.judge import Entry, as_kind, assert_agree, exact, faults_of, floats
from tests.robustness.tables import Tables
from tests.robustness.variants import layouts
from tests.sharded.ranks import Ranks

FUNCTIONS = [*function_entries.OPERATORS, *function_entries.PACKED, *function_entries.SETTINGS]
FUNCTIONS += description_entries.DESCRIPTIONS
METHODS = [*table_entries.METHODS, *table_entries.MODULE_METHODS]
SCENES = {
    "in memory": lambda: Tables(hr.Embeddings),
    "on disk": lambda: Tables(hr.Embeddings, path="tables", cache_bytes=200),
    "a module": lambda: Tables(hr.nn.Embeddings, cache_bytes=200),
}


def name_of(entry):
    return entry.name


def faults_from_either_kind(entry, scene=None):
    has_arrays = any(isinstance(value, np.ndarray) for value in entry.arguments.values())
    return faults_of(entry, False, scene) + (faults_of(entry, True, scene, only_arrays=True) if has_arrays else [])


@pytest.mark.parametrize("entry", FUNCTIONS, ids=name_of)
def test_functions(entry):
    faults = faults_from_either_kind(entry)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("entry", function_entries.MODULES, ids=name_of)
def test_dense_modules(entry):
    faults = faults_of(entry, tensors=True)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("entry", "scene"),
    [(entry, scene) for entry in METHODS for scene in SCENES if scene == "a module" or entry in table_entries.METHODS],
    ids=lambda value: getattr(value, "name", value),
)
def test_methods_of_tables(entry, scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults = faults_from_either_kind(entry, SCENES[scene]())
    assert not faults, "\n".join(faults)


def faults_of_sharded_tables(number, directory):
    os.chdir(directory)
    return faults_of(METHODS[number], True, Tables(hr.nn.ShardedEmbeddings))


@pytest.fixture(scope="module")
def one_rank():
    """tests/sharded has the faults that only some of several ranks meet."""
    with Ranks(1) as ranks:
        yield ranks


@pytest.mark.parametrize("entry", METHODS, ids=name_of)
def test_methods_of_sharded_tables(entry, one_rank, tmp_path):
    [faults] = one_rank(faults_of_sharded_tables, METHODS.index(entry), tmp_path)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "entry",
    [entry for entry in function_entries.OPERATORS if entry.name not in ("lengths_to_offsets", "jagged_positions")],
    ids=name_of,
)
def test_gradients_of_any_layout(entry):
    def gradients(function, arguments, grad):
        leaves = {
            name: value.detach().requires_grad_()
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        out = function(**arguments | leaves)
        out = out[0] if isinstance(out, tuple) else out
        grad = grad(torch.from_numpy(floats(*out.shape))).to(out.dtype)
        return torch.autograd.grad(out, list(leaves.values()), grad)

    for number in range(len(layouts(torch.ones(1)))):

        def laid_out(value, number=number):
            floating = isinstance(value, torch.Tensor) and value.is_floating_point()
            return layouts(value)[number].value if floating else value

        arguments = {name: as_kind(value, True) for name, value in entry.arguments.items()}
        first = next(iter(arguments))
        arguments[first] = laid_out(arguments[first])
        expected = gradients(entry.reference, {name: exact(value) for name, value in arguments.items()}, laid_out)
        for actual, wanted in zip(gradients(entry.call, arguments, laid_out), expected, strict=True):
            assert_agree(actual + 1, wanted + 1, entry.error)  # some are 0 but for the rounding of terms near 1


# Why each of these needs no entry of its own.
EXEMPT = {
    "GemmPlan": "a record that plan_gemm returns",
    "PackedWeight": "made by pack_weight",
    "PackedWeight.words_like": "called by linear, with a checked array",
    "nn.Linear.with_activation": "what forward calls",
    "nn.Dropout.forward": "the entry nn.Dropout",
    "nn.Linear.forward": "the entry nn.Linear",
    "nn.LayerNorm.forward": "the entry nn.LayerNorm",
    "nn.RMSNorm.forward": "the entry nn.RMSNorm",
    "nn.Embeddings.forward": "the same function as lookup",
    "nn.Embeddings.zero_grad": "takes only a flag",
}
TORCHS_OWN = {"in_features", "out_features", "bias", "device", "dtype", "normalized_shape", "elementwise_affine"}


def public_callables():
    names = [*hr.__all__, "optimize", *(f"nn.{name}" for name in hr.nn.__all__)]
    for name in names:
        found = getattr(hr.nn if name.startswith("nn.") else hr, name.removeprefix("nn."))
        yield name, found
        for attribute in dir(found) if inspect.isclass(found) else ():
            member = getattr(found, attribute)
            if not attribute.startswith("_") and inspect.isroutine(member) and "hotrow" in (member.__module__ or ""):
                yield f"{name}.{attribute}", member


def test_every_public_name_and_parameter_has_an_entry():
    varied = {}
    for entry in *FUNCTIONS, *function_entries.MODULES, *METHODS:
        varied.setdefault(entry.name, set()).update(entry.arguments)
    missing = {}
    for name, function in public_callables():
        parameters = inspect.signature(function).parameters.values()
        wanted = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        wanted -= {"self", "group"} | (TORCHS_OWN if name in map(name_of, function_entries.MODULES) else set())
        # The three kinds of tables share their entries, and nobody calls the optimizers' methods but hotrow.
        name = name.replace("Sharded", "")
        internal = name in EXEMPT or name.endswith(".state_size")
        if not internal and (left := wanted - varied.get(name, varied.get(name.removeprefix("nn."), set()))):
            missing[name] = left
    assert not missing


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda x: x.softmax(-1), "but got AttributeError"),
        (lambda x: hr.softmax(x + 0), "unclear TypeError"),
        (lambda x: hr.softmax(x) * 1.001, "differ"),
        (lambda x: hr.softmax(x).nan_to_num(), "other elements are finite"),
        (lambda x: hr.softmax(x.neg_().neg_().add_(1) if isinstance(x, torch.Tensor) else x), "changed its arguments"),
    ],
)
def test_the_judge_finds_faults(call, fault):
    entry = Entry("softmax", call, lambda x: x.softmax(-1), {"x": floats(2, 3)}, left_out=("x = axis",))
    assert any(fault in found for found in faults_of(entry, tensors=True))
