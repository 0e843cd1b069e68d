"""A tensor that refuses writes, since they would not reach the tables that it was made from."""

from typing import Any

import numpy as np
import torch

from hotrow.nn.embeddings import overriding
from hotrow.nn.embeddings.overriding import Function, call_plainly, replaced
from hotrow.torch_compat import never_compiled


class ReadOnlyCopy(torch.Tensor):
    """A copy that its caller may take for a view, or one number in place of many."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):  # another of the arguments stands for something
            return NotImplemented
        args, kwargs = overriding.input_first(args, kwargs)
        if overriding.written(function, args, kwargs, cls) and not overriding.needs_no_values(function):
            raise RuntimeError("this tensor was made from stored tables, and is read-only; clone it, or use write_rows")
        memory = set(map(_address, overriding.instances(args, cls)))
        result = call_plainly(function, *args, **kwargs)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return replaced(result, torch.Tensor, lambda each: read_only(each) if _address(each) in memory else each)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return call_plainly(torch.Tensor.as_subclass, self, torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _is_strided(tensor: torch.Tensor) -> bool:
    return call_plainly(getattr, tensor, "layout") is torch.strided


def _address(tensor: torch.Tensor) -> int:
    return call_plainly(torch.Tensor.untyped_storage, tensor).data_ptr() if _is_strided(tensor) else 0


def read_only(copy: torch.Tensor) -> torch.Tensor:
    return call_plainly(torch.Tensor.as_subclass, copy, ReadOnlyCopy)
