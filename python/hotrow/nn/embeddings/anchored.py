"""What every module with an anchor does when torch moves, copies, saves or loads it."""

from collections.abc import Callable
from typing import Any

import torch

from hotrow import torch_compat
from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.graph import Handle
from hotrow.nn.embeddings.loading import load_tensors
from hotrow.nn.embeddings.optimizer import GroupKey
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.nn.embeddings.saving import saved_tensors
from hotrow.old_pickles import upgraded

REPLACED = (
    "the tables' parameter cannot be replaced, since that would not reach their rows. Set its values with copy_, and "
    "tie, prune or parametrize it before hr.optimize. Leave hr.nn.table_parameters(model) out of functional_call, and "
    "give them to fully_shard as ignored_params"
)


class Anchored(torch.nn.Module):
    """Any other parameter, buffer or submodule that its user gives it is left to torch."""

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

    def _names_for_tables(self) -> set[str]:
        """Those of the parameters that hold no values of their own."""
        return {name for name, each in self.named_parameters(recurse=False) if isinstance(each, Anchor | GroupKey)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()
        super().zero_grad(set_to_none)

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
                if isinstance(key, GroupKey):
                    key.data = key.new_empty(0, device=probe.device)
            self._handle = Handle(anchor)
        pending.dtype = probe.dtype
        self._apply_to_the_rest(fn, recurse)
        return self

    def _apply_to_the_rest(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool) -> None:
        """By way of other modules, since torch's own method would read and write every row."""
        skipped = self._names_for_tables()
        named = {name: each for name, each in self.named_parameters(recurse=False) if name not in skipped}
        parameters = torch.nn.ParameterList(named.values())
        torch.nn.ModuleList([parameters, *(self.children() if recurse else ())])._apply(fn)
        buffers = [(name, fn(each)) for name, each in self.named_buffers(recurse=False, remove_duplicate=False)]
        for name, tensor in *zip(named, parameters, strict=True), *buffers:
            setattr(self, name, tensor)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._own_anchor().pending.table is None:
            destination[prefix + self._anchor_name] = torch.zeros(1, device=self._handle.device)
            # Not a key, which torch.distributed.checkpoint would ask of older saves too.
            names = [table.name for table in self._pending.embeddings.tables]
            torch_compat.module_metadata(destination, prefix)["tables"] = names
        saved = saved_tensors(self._pending.embeddings, self._pending.table, self._all_rows_written)
        if self._is_tied_to_earlier:  # savers know that a model's weights may be tied, and refuse other shared tensors
            saved = {key: tensor if key == "weight" else tensor.clone() for key, tensor in saved.items()}
        destination.update((prefix + key, tensor) for key, tensor in saved.items())
        rest, skipped = dict[str, Any](), self._names_for_tables()
        super()._save_to_state_dict(rest, "", keep_vars=True)  # detaching the anchor would take a view of the rows
        for key, value in rest.items():
            if key not in skipped:
                destination[prefix + key] = value if keep_vars or not torch.is_tensor(value) else value.detach()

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
        """Torch loads the rest first, and the keys that it does not expect are the tables'."""
        skipped, absent, left = {prefix + name for name in self._names_for_tables()}, list[str](), list[str]()
        rest = {key: value for key, value in state_dict.items() if key not in skipped}
        super()._load_from_state_dict(rest, prefix, metadata, True, absent, left, errors)
        missing += [key for key in absent if key not in skipped]
        tensors = state_dict | rest  # a hook may have renamed some
        given = {key.removeprefix(prefix): tensors[key] for key in (*skipped, *left) if key in tensors}
        given.pop("anchor", None)
        outcome = load_tensors(self._pending.embeddings, self._pending.table, given, metadata.get("tables", []))
        missing += [prefix + key for key in outcome.missing]
        unexpected += [prefix + key for key in outcome.unexpected]
        errors += [f"under {prefix!r}: {error}" for error in outcome.errors]

    _fqn_modifiers = torch_compat.accept_any_key
    _any_key = torch_compat.AnyKey()
