"""What a back end offers, and the choice between them.

`hotrow.cpu` satisfies `Backend`, and `hotrow.gpu` all of it but what `EmbeddingsBackend` adds. Their functions take
arrays with any strides and return new contiguous arrays of the same kind. The facade has checked dtypes and shapes; the
back end checks whatever depends on the contents (ids, offsets), and knows nothing of autograd.
"""

import importlib
from collections.abc import Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hotrow import cpu
from hotrow.arrays import loaded_torch
from hotrow.backend.attention import AttentionBackend
from hotrow.backend.dense import DenseBackend
from hotrow.backend.embeddings import EmbeddingsBackend, TablesBackend
from hotrow.backend.jagged import JaggedBackend
from hotrow.backend.normalization import NormalizationBackend
from hotrow.backend.retrieval import RetrievalBackend
from hotrow.launch.cuda_library import CudaUnavailableError
from hotrow.spec import Groups, Query


class _OnAnyDevice(
    AttentionBackend, DenseBackend, JaggedBackend, NormalizationBackend, RetrievalBackend, TablesBackend, Protocol
):
    """One protocol for each family of operators."""


class Backend(_OnAnyDevice, EmbeddingsBackend, Protocol): ...


CPU: Backend = cpu

if TYPE_CHECKING:  # hotrow.gpu is imported on first use, but mypy holds it to the protocols too
    from hotrow import gpu

    _GPU: _OnAnyDevice = gpu


def backend_for(arguments: Sequence[Any]) -> Backend:
    """The back end for the place where the arrays among `arguments` live."""
    torch = loaded_torch()
    kinds = (np.ndarray, torch.Tensor) if torch else np.ndarray
    arrays: list[Any] = [argument for argument in arguments if isinstance(argument, kinds)]
    places = {"NumPy" if isinstance(array, np.ndarray) else array.device for array in arrays}
    if len(places) > 1:
        if "NumPy" in places:
            raise TypeError("the arguments mix NumPy arrays and torch tensors; pass one kind")
        raise ValueError(f"the arguments are on different devices: {' and '.join(sorted(map(str, places)))}")
    return backend_on(places.pop())


@cache
def backend_on(place: Hashable) -> Backend:
    """`place` is a device, its name, or "NumPy"."""
    if (device := str(place)) in ("NumPy", "cpu"):
        return CPU
    if device.partition(":")[0] == "cuda":
        return cuda_backend()
    raise ValueError(f"hotrow has no back end for the device {device!r}")


@cache
def cuda_backend() -> Any:
    try:
        return importlib.import_module("hotrow.gpu")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise CudaUnavailableError("hotrow's CUDA back end needs torch; install a CUDA build of it") from None


def device_name(device: Any) -> str:
    """Either "cpu", or "cuda:" and an index, so that tables stay where they are when the current device changes."""
    name = str(device)
    return "cpu" if backend_on(name) is CPU else cuda_backend().device_name(name)


def tensor_device(name: str) -> Any:
    """The torch device of the tensors that go with tables on the device of this name."""
    return loaded_torch().device(name) if name == "cpu" else cuda_backend().tensor_device(name)


def groups_of(query: Query, background: bool = False) -> Groups:
    """Computed once, and kept in the query."""
    if (groups := query.groups) is None:
        group_by_row = backend_on(query.layout.device).group_by_row
        groups = query.groups = Groups(*group_by_row(query.for_grouping(), background))
    return groups
