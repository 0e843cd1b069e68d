"""Calls go one way: a module imports only from its own layer and those below it, and never in a circle.

Every import counts: those inside functions, those for type checking, those of stubs, and Cython's cimports.
"""

import graphlib
import re
from pathlib import Path

import pytest

from hotrow.torch_compat import PRIVATE_NAMES

ROOT = Path(__file__).parents[1]

# From the top. A module is in the layer with the longest matching name.
LAYERS = [
    ["examples", "__main__"],
    ["__init__"],
    ["nn"],
    ["distributed", "serving"],
    ["tables.embeddings"],
    ["tables.io"],
    ["tables.storage", "tables.ending"],
    ["tables"],
    ["ops", "store"],
    ["backend"],
    ["gpu"],
    ["cpu"],
    ["cpu.kernels"],
    # Descriptions of data, and helpers that call no back end.
    ["spec", "launch", "cpu.cache.slots", "cpu.embeddings.specs"],
    ["coercion", "columns"],
    ["cpu.runtime", "arrays", "devices", "background", "forking", "progress", "torch_compat", "old_pickles"],
]


def depth(module):
    return max(
        (len(name), n) for n, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}.")
    )[1]


def read_sources():
    """By module. One that is compiled has its .pyx, .pxd and .pyi together."""
    texts = {}
    for prefix, folder in ("", "python/hotrow"), ("", "pyx/hotrow"), ("gpu.", "gpu"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".pyi", ".pyx", ".pxd", ".pxi"):
                name = prefix + ".".join(path.relative_to(ROOT / folder).with_suffix("").parts)
                name = name.removesuffix(".__init__")
                texts[name] = texts.get(name, "") + path.read_text()
    return texts


SOURCES = read_sources()


def imports(text):
    """The modules that it names, without the package's name."""
    for source, names in re.findall(r"^ *from hotrow\.?(\S*) c?import (\([^)]*|.*)", text, re.MULTILINE):
        for name in re.findall(r"(?:^\(?|,)\s*([\w*]+)", names):
            yield module if (module := f"{source}.{name}".lstrip(".")) in SOURCES else source or "__init__"
    for module in re.findall(r"""(?:^ *c?import |import_module\(")hotrow\.?([\w.]*)(?!{)""", text, re.MULTILINE):
        if module or "import_module" not in text:
            yield module or "__init__"


GRAPH = {module: set(imports(text)) for module, text in SOURCES.items()}


def test_every_kind_of_import_is_seen():
    text = """
if TYPE_CHECKING:
    from hotrow.spec import Layout
def later():
    from hotrow import gpu, Table
    importlib.import_module("hotrow.nn")
from hotrow.cpu.runtime.pool cimport (
    Block,
)
cimport hotrow.cpu.store.types as types
"""
    assert set(imports(text)) == {"spec", "gpu", "__init__", "nn", "cpu.runtime.pool", "cpu.store.types"}


def test_calls_go_one_way():
    assert not [(module, used) for module in GRAPH for used in GRAPH[module] if depth(used) < depth(module)]


def test_no_module_imports_itself_by_way_of_others():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == SOURCES.keys()


def test_only_kernels_hold_vector_code():
    """A driver is compiled for the portable set alone."""
    users = {module for module in GRAPH if any(".kernels.simd" in name for name in GRAPH[module])}
    assert users and all(module.startswith("cpu.kernels.") for module in users)


def test_nothing_asks_a_storage_for_its_type():
    asks = re.compile(r"(isinstance|issubclass|type)\(.*(Storage|ShardArrays|HostMemory)\b")
    assert not [module for module, text in SOURCES.items() if asks.search(text)]


LISTED = {part for name in PRIVATE_NAMES for part in re.split("[.|]", name)}
OVERRIDDEN = {"_apply", "_save_to_state_dict", "_load_from_state_dict"}


@pytest.mark.parametrize("module", ["torch_compat", "ops.routing"])
def test_every_private_name_of_torch_has_its_reason(module):
    used = set(re.findall(r"\.(_[A-Za-z]\w*)", SOURCES[module]))
    assert used and used <= LISTED


def test_private_names_of_torch_stand_in_two_places():
    names = {name for name in LISTED if name.startswith("_")} - OVERRIDDEN
    names |= {"_parameters", "_modules", "_buffers"}
    private = re.compile(rf"""torch("\])?(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_|\.({"|".join(names)})\b""")
    assert {module for module, text in SOURCES.items() if private.search(text)} == {"torch_compat", "ops.routing"}
