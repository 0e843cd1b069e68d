"""Sorts a call by its arguments. It is compiled because every call passes here, and a small one takes a microsecond."""

import numpy as np

from hotrow.arrays import loaded_torch
from hotrow.torch_compat import require_private_names

ON_CPU = 0  # arrays of one kind, in CPU memory, that nothing watches
RECORDED_ON_CPU = 1  # the same, but autograd has to see the call
ON_GPU = 2  # these two likewise, for tensors on one GPU
RECORDED_ON_GPU = 3
TRACED = 4  # torch's dispatcher has to see it
ELSEWHERE = 5  # another device, or a mix

cdef enum:  # in place of a GPU's index
    CPU_MEMORY = -2
    OTHER_DEVICE = -3

cdef type _ndarray = np.ndarray
cdef object _tensor = None, _parameter, _is_grad_enabled, _forward_mode, _is_forward_grad_enabled
cdef object _count_dispatch_modes, _is_jit_tracing, _is_transforming


cdef inline bint _is_scalar(object argument):
    return argument is None or type(argument) is str or type(argument) is int or type(argument) is float or (
        type(argument) is bool
    )


cdef inline int _place_of(object tensor) except? -1:
    return CPU_MEMORY if tensor.is_cpu else tensor.get_device() if tensor.is_cuda else OTHER_DEVICE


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
    cdef bint ndarrays = False, tensors = False, subclassed = False, watched = False, recording = False, plain
    cdef bint mixed = False
    cdef int place = CPU_MEMORY, its_place
    for argument in arguments:
        if _is_scalar(argument):
            continue
        if isinstance(argument, _ndarray):
            ndarrays = True
        elif _tensor is not None or _find_torch():
            plain = type(argument) is _tensor or type(argument) is _parameter
            if plain or isinstance(argument, _tensor):
                recording = recording if tensors else _is_grad_enabled()
                subclassed |= not plain
                its_place = CPU_MEMORY if subclassed else _place_of(argument)
                mixed |= its_place == OTHER_DEVICE or (tensors and its_place != place)
                tensors, place = True, its_place
                watched = watched or (recording and argument.requires_grad)
    if not tensors:
        return ON_CPU
    if ndarrays:
        return ELSEWHERE
    if subclassed or _count_dispatch_modes() or _is_jit_tracing() or _is_transforming():
        return TRACED
    if mixed:
        return ELSEWHERE
    # Forward-mode derivatives are refused by autograd, and would otherwise be dropped.
    if watched or (_forward_mode._current_level >= 0 and _is_forward_grad_enabled()):
        return RECORDED_ON_CPU if place == CPU_MEMORY else RECORDED_ON_GPU
    return ON_CPU if place == CPU_MEMORY else ON_GPU
