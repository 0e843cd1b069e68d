"""What every module with an anchor does when torch moves, copies, saves or loads it."""

from collections.abc import Callable
from typing import Any

import torch

from hotrow import torch_compat
from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.graph import Handle
from hotrow.nn.embeddings.loading import load_tensors
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.nn.embeddings.saving import saved_tensors
from hotrow.old_pickles import upgraded

REPLACED = (
    "the tables' parameter cannot be replaced, since that would not reach their rows. Set its values with copy_, and "
    "tie, prune or parametrize it before hr.optimize. Leave hr.nn.table_parameters(model) out of functional_call, and "
    "give them to fully_shard as ignored_params"
)


class Anchored(torch.nn.Module):
    _pending: PendingGradient
    _handle: Handle
    _anchor_name: str
    _all_rows_written = False
    _is_tied_to_earlier = False

    def _anchor_to(self, anchor: Anchor) -> None:
        self._pending, self._handle = anchor.pending, Handle(anchor)
        setattr(self, self._anchor_name, anchor)

    def _own_anchor(self) -> Anchor:
        if getattr(anchor := torch_compat.parameter_of(self, self._anchor_name), "pending", None) is not self._pending:
            raise RuntimeError(REPLACED)
        return anchor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._anchor_name and getattr(value, "pending", None) is not self._pending:
            raise RuntimeError(REPLACED)
        super().__setattr__(name, value)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(upgraded(fields))
        anchor = getattr(self, self._anchor_name)
        self._anchor_to(anchor if isinstance(anchor, Anchor) else Anchor(self._pending, anchor.requires_grad))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda` and `cpu` take the tables along. A dtype leaves them as they are."""
        pending, anchor = self._pending, getattr(self, self._anchor_name)
        probe = fn(torch.empty(1, dtype=pending.dtype, device=self._handle.device))
        if probe.is_cpu and probe.is_shared() and pending.wanted:
            raise RuntimeError("tables cannot be trained in shared memory; use sharded tables, or freeze them")
        if probe.device != self._handle.device:
            if pending.gradients:
                raise RuntimeError("the tables have a pending gradient; step or zero it before moving them")
            pending.embeddings._move(probe.device)
            anchor.follow_tables()
            for key in self.parameters(recurse=False):
                if key is not anchor:
                    key.data = key.new_empty(0, device=probe.device)
            self._handle = Handle(anchor)
        pending.dtype = probe.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._own_anchor().pending.table is None:
            destination[prefix + self._anchor_name] = torch.zeros(1, device=self._handle.device)
        if self._pending.table is None:  # not a key, which torch.distributed.checkpoint would ask of older saves too
            names = [table.name for table in self._pending.embeddings.tables]
            torch_compat.module_metadata(destination, prefix)["tables"] = names
        saved = saved_tensors(self._pending.embeddings, self._pending.table, self._all_rows_written)
        if self._is_tied_to_earlier:  # savers know that a model's weights may be tied, and refuse other shared tensors
            saved = {key: tensor if key == "weight" else tensor.clone() for key, tensor in saved.items()}
        destination.update((prefix + key, tensor) for key, tensor in saved.items())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        given.pop("anchor", None)
        outcome = load_tensors(self._pending.embeddings, self._pending.table, given, metadata.get("tables", []))
        missing += [prefix + key for key in outcome.missing]
        unexpected += [prefix + key for key in outcome.unexpected]
        errors += [f"under {prefix!r}: {error}" for error in outcome.errors]

    _fqn_modifiers = torch_compat.accept_any_key
    _any_key = torch_compat.AnyKey()
