"""Calls go one way: a module imports only from its own layer and those below it. Cython's cimports count too."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]

# From the top. A module is in the layer with the longest matching name.
LAYERS = [
    ["examples", "__main__"],
    ["__init__"],
    ["nn"],
    ["embeddings"],
    ["functional", "store"],
    ["backend"],
    ["gpu"],
    ["cpu"],
    ["cpu.kernels"],
    # Descriptions of data, and helpers that call no back end.
    ["embeddings.background", "functional.reduction_plan"],
    ["backend.cuda_library", "backend.launch_plans", "cpu.cache.slots", "cpu.embeddings.specs"],
    ["cpu.runtime", "arrays"],
]
UPWARDS = {
    # Under torch.compile, and only then, the facade hands a call to its registered torch operator.
    ("functional.operator", "nn.library"),
    ("embeddings.batch", "nn.embeddings_graph"),
    # Only the types and constants of what the back end is given.
    ("gpu.bounds", "embeddings.query"),
    ("gpu.embeddings", "embeddings.layout"),
}


def depth(module):
    return max(
        (len(name), n) for n, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}.")
    )[1]


def sources():
    for prefix, folder in ("", "python/hotrow"), ("", "pyx/hotrow"), ("gpu.", "gpu"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
                yield prefix + ".".join(path.relative_to(ROOT / folder).with_suffix("").parts), path.read_text()


def imports(text):
    """Those that run, without the package's name. `from a import b` gives `a.b`."""
    text = re.sub(r"^if TYPE_CHECKING:.*\n(?:(?: .*)?\n)*", "", text, flags=re.MULTILINE)
    for source, names in re.findall(r"^ *from hotrow\.?(\S*) c?import (\([^)]*|.*)", text, re.MULTILINE):
        yield from (f"{source}.{name}".lstrip(".") for name in re.findall(r"(?:^\(?|,)\s*([\w*]+)", names))
    for module in re.findall(r"^ *c?import hotrow\.?(\S*)", text, re.MULTILINE):
        yield module or "__init__"


def test_calls_go_one_way():
    upwards = {
        (module, imported.rpartition(".")[0] or imported)
        for module, text in sources()
        for imported in imports(text)
        if depth(imported) < depth(module)
    }
    assert upwards == UPWARDS


def test_only_kernels_hold_vector_code():
    """A driver is compiled for the portable set alone."""
    users = {module for module, text in sources() if any(".kernels.simd" in name for name in imports(text))}
    assert users and all(module.startswith("cpu.kernels.") for module in users)
