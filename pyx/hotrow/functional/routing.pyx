"""Sorts a call by its arguments. It is compiled because every call passes here, and a small one takes a microsecond."""

import sys

import numpy as np

ON_CPU = 0  # arrays of one kind, in CPU memory, that autograd does not watch
RECORDED = 1  # some tensor needs its gradient
ELSEWHERE = 2  # another device, a tensor subclass, or a mix

cdef type _ndarray = np.ndarray
cdef dict _modules = sys.modules
cdef object _tensor = None, _parameter = None, _is_grad_enabled = None


cdef inline bint _is_scalar(object argument):
    return argument is None or type(argument) is str or type(argument) is int or type(argument) is float or (
        type(argument) is bool
    )


cdef bint _find_torch():
    global _tensor, _parameter, _is_grad_enabled
    torch = _modules.get("torch")
    if torch is not None:
        _tensor, _parameter, _is_grad_enabled = torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled
    return torch is not None


def route(tuple arguments):
    cdef bint ndarrays = False, tensors = False, unusual = False, watched = False
    for argument in arguments:
        if _is_scalar(argument):
            continue
        if isinstance(argument, _ndarray):
            ndarrays = True
        elif _tensor is not None or _find_torch():
            plain = type(argument) is _tensor or type(argument) is _parameter
            if plain or isinstance(argument, _tensor):
                tensors = True
                unusual |= not plain or not argument.is_cpu
                watched = watched or argument.requires_grad
    if watched and _is_grad_enabled():
        return RECORDED
    return ELSEWHERE if unusual or (ndarrays and tensors) else ON_CPU
