"""docs/api.md has every public name, with the signature that the code has."""

import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import hotrow as hr

TEXT = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
# Those that open a line or a row.
SIGNATURES = re.findall(r"^(?:\| )?`([\w.]+)(\(.*?\))`", TEXT, re.MULTILINE)
INSTANCES = {"emb": hr.Embeddings, "layers": hr.PackedLayers, "module": hr.nn.Embeddings}
CALLED = {"layers": hr.PackedLayers.__call__, "dlrm": hr.PackedDLRM.__call__, "module": hr.nn.Embeddings.forward}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name != "self"]


@pytest.mark.parametrize(("name", "signature"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_the_signature_is_that_of_the_code(name, signature):
    first, *rest = name.split(".")
    function = CALLED.get(name) or reduce(getattr, rest, {"hr": hr, **INSTANCES}[first])
    assert parameters(eval(f"lambda {signature[1:-1]}: None")) == parameters(function)


def test_no_public_name_is_missing():
    names = {f"hr.{name}" for name in (*hr.__all__, "optimize")} | {f"hr.nn.{name}" for name in hr.nn.__all__}
    for instance, kind in {"emb": hr.Embeddings, "layers": hr.PackedLayers, "hr.Batch": hr.Batch}.items():
        names |= {f"{instance}.{name}" for name, _ in inspect.getmembers(kind, callable) if not name.startswith("_")}
    without_signature = {"hr.GemmPlan", "hr.PackedWeight", "hr.nn.LayerNorm", "hr.nn.RMSNorm"}  # results, and torch's
    assert all(f"`{name}`" in TEXT for name in without_signature)
    listed = {name.replace("hr.Embeddings.", "emb.") for name, _ in SIGNATURES}
    assert names - listed == without_signature
