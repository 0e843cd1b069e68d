"""Opens what version 0.1.0 pickled, such as the file of `torch.save(model)`. A pickle names the modules of its day."""

import importlib
import re
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Where the names of each old module are now. Those of any other are public ones.
_MOVED = {
    "embeddings.layout": "spec",
    "embeddings.memory": "tables.storage.arrays",
    "embeddings.placement": "tables.storage.protocol",
    "embeddings.resolver": "tables.resolver",
    "nn.embeddings_ledger": "nn.embeddings.optimizer",
}
_RENAMED = {"MemoryPlacement": "ArrayStorage", "Ledger": "PendingGradient"}
_OLD_MODULE = re.compile(r"hotrow\.((embeddings|functional)(\..*)?|nn\.embeddings_ledger)")


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """An unpickled object's attributes, under today's names."""
    if "_placement" in fields:
        storage = fields["_storage"] = fields.pop("_placement")
        storage.read_only, storage.layout.lr = fields.pop("read_only"), fields.pop("lr")
        fields["_resolver"].__init__(storage.layout, fields["_resolver"].bounds_check)
    return {"_pending" if name == "_ledger" else name: value for name, value in fields.items()}


def _reopen(kind: Any, path: str, options: dict[str, Any], name: tuple[int, int]) -> Any:
    (opened := kind.open(path, read_only=True, **options))._restore(*name)
    return opened


def _find(module: str, name: str) -> Any:
    if name == "_reopen":
        return _reopen
    if name.startswith("__"):
        raise AttributeError(name)
    now = importlib.import_module(f"hotrow.{_MOVED[module]}" if module in _MOVED else "hotrow")
    return getattr(now, _RENAMED.get(name, name))


class _OldModules:
    """A finder and a loader. Their base classes would take longer to import than the rest of hotrow."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if _OLD_MODULE.fullmatch(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("hotrow."))


sys.meta_path.append(_OldModules())
