"""Every private name of torch that hotrow relies on, and why no public one will do.

Other modules reach them only through the functions here, except `ops/routing.pyx`, which every call passes and so keeps
its own references. Nothing here imports torch: whoever calls has a tensor or a module already.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any

# By their path from `torch`, where "Module()" is an instance, and either of "new|old" will do.
PRIVATE_NAMES = {
    "Tensor._version": "to notice that a tensor which is held, not copied, has changed in place",
    "Tensor._base": "to tell a gradient's own views from other tensors on its memory",
    "Tensor._cdata": "to count those views",
    "Tensor._backward_hooks": "to leave alone a weight whose gradient a hook may change",
    "Tensor._post_accumulate_grad_hooks": "likewise",
    "UntypedStorage._cdata": "to name a gradient's memory",
    "UntypedStorage._swap_data_ptr_": "to give a copy to all tensors that share a table's memory, before it changes",
    "_C._storage_Use_Count": "to know whether a parameter's gradient shares that memory",
    "_C._current_graph_task_id": "to keep the gradients of concurrent and nested backward passes apart",
    "autograd.Variable._execution_engine.queue_callback": "to act at the end of a backward pass",
    "autograd.function.InplaceFunction._backward_cls": "to skip autograd's Python layers, which outlast a small kernel",
    "_C._are_functorch_transforms_active": "to keep torch.func from dropping a gradient",
    "_C._is_any_autocast_enabled": "because asking for each device takes a tenth of a small product",
    "_C._len_torch_dispatch_stack": "to send calls under a dispatch mode through the dispatcher",
    "_C._is_tracing": "because the public wrapper is Python, which every call would pay for",
    "_C._is_fwd_grad_enabled": "to refuse forward-mode derivatives, which would otherwise be dropped",
    "autograd.forward_ad._current_level": "to know whether there can be any such derivatives",
    "_lazy_clone": "to mark a packed weight's memory, since version counters miss writes through .data",
    "_C._is_cow_tensor": "to read that mark",
    "_int_mm": "for int8 products on a GPU",
    "_disable_dynamo": "because the public one imports all of dynamo at once",
    "_dynamo.config.nontraceable_tensor_subclasses": "or a graph would take an anchor for the one zero that it holds",
    "nn.Module()._forward_hooks": "to leave alone a layer that a hook observes",
    "nn.Module()._forward_pre_hooks": "likewise",
    "nn.Module()._backward_hooks": "likewise",
    "nn.Module()._backward_pre_hooks": "likewise",
    "nn.modules.module._has_any_global_hook": "likewise",
    "nn.Module()._parameters": "because a parameter's attribute is found only after Python has raised for it",
    "optim.optimizer._global_optimizer_pre_hooks": "to skip torch's slow wrapper around a step that nothing watches",
    "optim.optimizer._global_optimizer_post_hooks": "likewise",
    "optim.Optimizer()._optimizer_step_pre_hooks": "likewise",
    "optim.Optimizer()._optimizer_step_post_hooks": "likewise",
    "autograd.profiler._is_profiler_enabled": "likewise",
    "nn.Module._apply": "which the tables override, to follow to(), cuda() and cpu()",
    "nn.Module._save_to_state_dict": "which they override, since a hook would not be pickled with them",
    "nn.Module._load_from_state_dict": "likewise",
    "nn.Module().state_dict()._metadata": "to say which table each count of steps belongs to, without another key",
    "utils._foreach_utils._foreach_supported_types": "or clipping would take a model's gradients one at a time",
    "distributed._composable_state._module_state_mapping": "to refuse unsharded tables beside fully_shard",
    "distributed.fsdp.FSDPModule._get_fsdp_state": "to find the ranks over which it shards",
    "distributed.fsdp._fully_shard._fsdp_state.FSDPState()._fsdp_param_groups|_fsdp_param_group": "likewise",
    "nn.parallel.DistributedDataParallel._active_ddp_module": "to refuse tables that would drift apart between ranks",
    "distributed.ProcessGroup._get_backend": "to give the tables' own groups the timeout of the caller's",
    "distributed.ProcessGroup._device_types": "likewise",
    "distributed.ProcessGroupGloo._Options._timeout": "likewise",
}


def _attribute(found: Any, name: str) -> Any:
    if name == "optimizer":  # torch.optim hides this module
        return sys.modules["torch.optim.optimizer"]
    if name == "Optimizer()":  # as if unpickled, since a constructor imports dynamo. Either patches the class's step
        unpickled: Any = object.__new__(type("Probe", (found.Optimizer,), {}))
        unpickled.__setstate__({"defaults": {}})
        return unpickled
    if name.endswith("()"):
        return getattr(found, name.removesuffix("()"))()
    new, _, old = name.partition("|")
    return getattr(found, old if old and not hasattr(found, new) else new)


def _is_in_use(torch: Any, name: str) -> bool:
    for module in "distributed.fsdp", "_dynamo":  # each takes most of a second to import
        if name.startswith(f"{module}."):
            return f"torch.{module}" in sys.modules
    if name == "UntypedStorage._swap_data_ptr_":  # without it, tables are copied at once
        return can_swap_memory()
    if name.startswith("distributed."):
        return torch.distributed.is_available() and bool(importlib.import_module("torch.distributed._composable_state"))
    return True


@cache
def require_private_names() -> None:
    """Called once torch is loaded, before any of them is used."""
    torch = sys.modules["torch"]
    for name, reason in PRIVATE_NAMES.items():
        try:
            if _is_in_use(torch, name):
                reduce(_attribute, name.split("."), torch)
        except (AttributeError, ImportError):
            raise ImportError(
                f"torch {torch.__version__} has no torch.{name}, which hotrow uses ({reason}); "
                "upgrade hotrow, or install torch 2.13"
            ) from None


def version_of(tensor: Any) -> int | None:
    """None for an inference tensor, whose changes are not counted."""
    return None if tensor.is_inference() else tensor._version


def share_memory_with_others(tensors: Iterable[Any]) -> bool:
    """Whether a tensor that is neither one of these nor a base of one uses their memory."""
    holders: dict[int, set[int]] = {}
    for tensor in tensors:
        own, base = holders.setdefault(tensor.untyped_storage()._cdata, set()), tensor._base
        own.add(tensor._cdata)
        if base is not None:
            own.add(base._cdata)
    count = sys.modules["torch"]._C._storage_Use_Count
    for storage, own in holders.items():  # noqa: SIM110, since a generator takes longer than all the rest
        if count(storage) > len(own) + 1:  # its Python object is one more
            return True
    return False


def can_swap_memory() -> bool:
    return hasattr(sys.modules["torch"].UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: Any, second: Any) -> None:
    """Of two untyped storages."""
    first._swap_data_ptr_(second)


def current_backward() -> int:
    """A number for the backward pass that this thread is in, higher for a later one; or -1."""
    return sys.modules["torch"]._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(callback)


def native_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without torch's Python layers around both passes. They serve options that we do
    not use, and `torch.func`, whose calls go elsewhere."""
    function._backward_cls.apply = function.backward
    native: Any = super(sys.modules["torch"].autograd.Function, function)
    return native.apply


def is_transforming() -> bool:
    return sys.modules["torch"]._C._are_functorch_transforms_active()


def is_jit_tracing() -> bool:
    return sys.modules["torch"]._C._is_tracing()


def is_any_autocast_enabled(torch: Any) -> bool:
    return torch._C._is_any_autocast_enabled()


def mark_memory(tensor: Any) -> None:
    """Torch clears the mark whenever it hands the memory out for writing."""
    sys.modules["torch"]._lazy_clone(tensor)  # the clone is dropped, so that a write copies nothing


def is_memory_marked(tensor: Any) -> bool:
    return sys.modules["torch"]._C._is_cow_tensor(tensor)


def int8_product(left: Any, right: Any) -> Any:
    return sys.modules["torch"]._int_mm(left, right)


def never_compiled(function: Any) -> Any:
    return sys.modules["torch"]._disable_dynamo(function)


def hide_from_compiler(*kinds: type) -> None:
    importlib.import_module("torch._dynamo").config.nontraceable_tensor_subclasses.update(kinds)


def module_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """What that module will get along with its tensors. A caller's own plain dict keeps none."""
    return getattr(state_dict, "_metadata", {}).setdefault(prefix[:-1], {})


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: Any) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or sys.modules["torch"].nn.modules.module._has_any_global_hook())


def wraps_itself(step: Any) -> Any:
    """Marks an optimizer's `step` that calls `Optimizer.profile_hook_step` by itself, where that is needed."""
    step.hooked = True
    return step


def is_step_watched(optimizer: Any, ignored_hooks: set[int]) -> bool:
    """Whether there is a profiler, or a hook on its step beside the global ones with these handles' ids."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    hooks = sys.modules["torch.optim.optimizer"]
    return sys.modules["torch"].autograd.profiler._is_profiler_enabled or not (
        ignored_hooks.issuperset(hooks._global_optimizer_pre_hooks)
        and ignored_hooks.issuperset(hooks._global_optimizer_post_hooks)
    )


def parameter_of(module: Any, name: str) -> Any:
    return module._parameters.get(name)


def active_ddp_wrapper() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return sys.modules["torch"].nn.parallel.DistributedDataParallel._active_ddp_module


def timeout_of(group: Any) -> Any:
    return group._get_backend(group._device_types[0]).options._timeout


def allow_in_foreach(kind: type) -> None:
    sys.modules["torch"].utils._foreach_utils._foreach_supported_types.append(kind)


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def fully_sharded_meshes() -> list[Any]:
    """Those of the modules of this process that `fully_shard` has been applied to."""
    modules = list(sys.modules["torch"].distributed._composable_state._module_state_mapping)
    states = [module._get_fsdp_state() for module in modules if hasattr(module, "_get_fsdp_state")]
    return [group.mesh_info.mesh for state in states for group in _parameter_groups(state)]


def write_as_bytes(tensor: Any, name: str, *_: object) -> list[Any]:
    """Has torch.distributed.checkpoint save a tensor as it would any object, so that it loads at any length."""
    planner = sys.modules["torch.distributed.checkpoint.planner"]
    return [planner.WriteItem(planner.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]


_ANY_KEY = "_any_key"


class AnyKey(dict[str, str]):
    """torch.distributed.checkpoint follows each key of a `state_dict` through the model's attributes. A module whose
    `_fqn_modifiers` gives this, and which has it as `_any_key`, may have any keys."""

    def get(self, name: str, default: Any = None) -> str:
        return _ANY_KEY

    def __getattr__(self, name: str) -> "AnyKey":
        if name.startswith(("__", "_fqn")):
            raise AttributeError(name)
        return self


def accept_any_key(module: Any) -> AnyKey:
    return getattr(module, _ANY_KEY)
