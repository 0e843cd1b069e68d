"""Sorts a call by its arguments. It is compiled because every call passes here, and a small one takes a microsecond."""

import numpy as np

from hotrow.arrays import loaded_torch
from hotrow.torch_compat import require_private_names

ON_CPU = 0  # arrays of one kind, in CPU memory, that nothing watches
RECORDED_ON_CPU = 1  # the same, but autograd has to see the call
RECORDED = 2  # the same on another device
TRACED = 3  # torch's dispatcher has to see it
ELSEWHERE = 4  # another device, or a mix

cdef type _ndarray = np.ndarray
cdef object _tensor = None, _parameter, _is_grad_enabled, _forward_mode, _is_forward_grad_enabled
cdef object _count_dispatch_modes, _is_jit_tracing, _is_transforming


cdef inline bint _is_scalar(object argument):
    return argument is None or type(argument) is str or type(argument) is int or type(argument) is float or (
        type(argument) is bool
    )


cdef bint _find_torch():
    global _tensor, _parameter, _is_grad_enabled, _forward_mode, _is_forward_grad_enabled
    global _count_dispatch_modes, _is_jit_tracing, _is_transforming
    torch = loaded_torch()
    if torch is None:
        return False
    require_private_names()  # which lists these too
    _parameter, _is_grad_enabled, _forward_mode = torch.nn.Parameter, torch.is_grad_enabled, torch.autograd.forward_ad
    _count_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    _is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
    _is_transforming = torch._C._are_functorch_transforms_active
    _tensor = torch.Tensor
    return True


def route(tuple arguments):
    cdef bint ndarrays = False, tensors = False, subclassed = False, off_cpu = False, watched = False, plain
    cdef bint recording = False
    for argument in arguments:
        if _is_scalar(argument):
            continue
        if isinstance(argument, _ndarray):
            ndarrays = True
        elif _tensor is not None or _find_torch():
            plain = type(argument) is _tensor or type(argument) is _parameter
            if plain or isinstance(argument, _tensor):
                recording = recording if tensors else _is_grad_enabled()
                tensors = True
                subclassed |= not plain
                off_cpu = off_cpu or not argument.is_cpu
                watched = watched or (recording and argument.requires_grad)
    if not tensors:
        return ON_CPU
    if ndarrays:
        return ELSEWHERE
    if subclassed or _count_dispatch_modes() or _is_jit_tracing() or _is_transforming():
        return TRACED
    # Forward-mode derivatives are refused by autograd, and would otherwise be dropped.
    if watched or (_forward_mode._current_level >= 0 and _is_forward_grad_enabled()):
        return RECORDED if off_cpu else RECORDED_ON_CPU
    return ELSEWHERE if off_cpu else ON_CPU
