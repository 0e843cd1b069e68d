"""Keeps unsharded tables from training with `DistributedDataParallel`, which would leave each rank its own rows."""

import gc
import weakref
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hotrow.torch_compat import active_ddp_wrapper, current_backward, fully_sharded_meshes

_CAN_HAVE_RANKS = dist.is_available()

DRIFT = (
    "DistributedDataParallel and fully_shard cannot average the gradient of unsharded tables, so each rank's would "
    "drift apart; use hr.nn.ShardedEmbeddings, or call hr.optimize after init_process_group, or freeze them with "
    "requires_grad_(False)"
)


class _Watch:
    """Notes the last backward pass that reached the parameters of a wrapper of several ranks.

    Torch keeps no list of wrappers. So those that exist are searched for, once, and later ones are seen being made.
    """

    def __init__(self) -> None:
        self.last_backward = -1
        self._unhooked = weakref.WeakSet(
            each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)
        )
        torch.nn.modules.module.register_module_module_registration_hook(self._notice_wrapper)

    def _notice_wrapper(self, parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._unhooked.add(parent)

    def hook_new_wrappers(self) -> None:
        for wrapper in list(self._unhooked):
            if hasattr(wrapper, "reducer"):  # or it is still being made
                self._unhooked.discard(wrapper)
                hook = torch.utils.hooks.unserializable_hook(partial(_note_backward, weakref.ref(wrapper)))
                for parameter in wrapper.parameters() if wrapper.process_group.size() > 1 else ():
                    if parameter.requires_grad:
                        parameter.register_hook(hook)


_watch = cache(_Watch)


def _note_backward(wrapper: "weakref.ref[DistributedDataParallel]", _: torch.Tensor) -> None:
    if wrapper() is not None:  # its parameters may outlive it
        _watch().last_backward = current_backward()


def has_other_ranks() -> bool:
    return _CAN_HAVE_RANKS and dist.GroupMember.WORLD is not None and dist.get_world_size() > 1


def check_lookup() -> None:
    """Before a lookup that will give the tables a gradient."""
    if has_other_ranks():
        wrapper = active_ddp_wrapper()
        if (wrapper is not None and wrapper.process_group.size() > 1) or any(
            m.size() > 1 for m in fully_sharded_meshes()
        ):
            raise RuntimeError(DRIFT)
        _watch().hook_new_wrappers()


def shared_this_backward() -> bool:
    """At the end of a backward pass on several ranks: whether a wrapper took part in it, or in a pass nested in it."""
    return _watch().last_backward >= current_backward()
