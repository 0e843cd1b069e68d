"""Opens what version 0.1.0 pickled, such as the file of `torch.save(model)`. A pickle names the modules of its day."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _embeddings() -> dict[str, Any]:
    from hotrow.tables.embeddings import Embeddings

    class OldEmbeddings(Embeddings):
        def __setstate__(self, fields: Any) -> None:
            storage = fields["_placement"]
            storage.read_only, storage.layout.lr = fields["read_only"], fields["lr"]
            super().__setstate__((storage, fields["_resolver"].bounds_check))
            self.__class__ = Embeddings  # type: ignore[assignment]

    def reopen(_: type, path: str, options: dict[str, Any], name: tuple[int, int]) -> Embeddings:
        (opened := Embeddings.open(path, read_only=True, **options))._restore(*name)
        return opened

    return {"Embeddings": OldEmbeddings, "_reopen": reopen}


def _from(module: str, **renamed: str) -> Callable[[], dict[str, Any]]:
    def names() -> dict[str, Any]:
        found = vars(importlib.import_module(f"hotrow.{module}"))
        return {old: found[renamed.get(old, old)] for old in (*found, *renamed) if not old.startswith("__")}

    return names


_OLD_MODULES: dict[str, Callable[[], dict[str, Any]]] = {
    "embeddings": dict,
    "embeddings.batch": _from("tables.batch"),
    "embeddings.collection": _embeddings,
    "embeddings.layout": _from("spec"),
    "embeddings.memory": _from("tables.storage.arrays", MemoryPlacement="ArrayStorage"),
    "embeddings.optimizers": _from("spec"),
    "embeddings.persistence": _embeddings,
    "embeddings.placement": _from("tables.storage.protocol"),
    "embeddings.resolver": _from("tables.resolver"),
    "embeddings.table": _from("spec"),
    "functional": dict,
    "functional.dense": dict,
    "functional.dense.layers": _from("ops.dense.layers"),
    "functional.dense.packing": _from("ops.dense.packing"),
    "nn.embeddings_ledger": _from("nn.embeddings.optimizer", Ledger="PendingGradient"),
}


class _OldModules:
    """A finder and a loader. Their base classes would take longer to import than the rest of hotrow."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("hotrow.") and name.removeprefix("hotrow.") in _OLD_MODULES
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_OLD_MODULES[module.__name__.removeprefix("hotrow.")]())


sys.meta_path.append(_OldModules())
