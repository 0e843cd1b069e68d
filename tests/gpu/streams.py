"""Makes the emulation as unforgiving as a GPU about where memory is and about the order of streams.

Inside `pretend_cuda`, tensors may be put on "cuda", and say that they are there. It is an error for host code to read
one, for an operation to mix one with the host's, or for a kernel to be given pageable memory. Streams and events keep
vector clocks, so it is also an error to use memory that another stream wrote without having waited for that, or that
another stream allocated without telling the allocator. Work still runs at once; only the bookkeeping is real.
"""

import contextlib
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torch._dynamo  # it lists the attributes of tensors on import, which must not be under the pretence
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hotrow.gpu.loader import kernels
from hotrow.nn.embeddings.pending import zero_on
from hotrow.ops import operator

CUDA = torch.device("cuda", 0)
FACTORIES = "empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "rand", "randn", "randint"
TAKE_HOST_TENSORS = "copy_", "index", "index_put_", "_index_put_impl_"
PINNED, ANYWHERE = "pinned", "made inside torch"

_local = threading.local()
_lock = threading.RLock()
_finished = Counter()  # what the host has waited for, and every later launch therefore follows
_storages = weakref.WeakValueDictionary()  # on the device, by address


class Stream:
    def __init__(self, device=None):
        self.clock = Counter()

    def tick(self):
        with _lock:
            self.clock |= _finished
            self.clock[self] += 1
            return self.clock[self]

    def wait_stream(self, other):
        with _lock:
            self.clock |= other.clock

    def synchronize(self):
        with _lock:
            _finished.update(self.clock - _finished)


_default = Stream()


def current_stream(device=None):
    return getattr(_local, "stream", _default)


@contextlib.contextmanager
def on_stream(stream):
    before, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


class Event:
    def __init__(self):
        self.point = Stream()

    def record(self, stream=None):
        with _lock:
            self.point.clock = (stream or current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_stream(self.point)

    def synchronize(self):
        self.point.synchronize()


class Memory:
    """What is known of a storage on the device."""

    lasts = False  # it is complete, and is never changed or freed

    def __init__(self):
        self.announced = {current_stream()}
        self.wrote()

    def wrote(self):
        self.writer, self.when = current_stream(), current_stream().tick()

    def use(self, what):
        stream = current_stream()
        stream.tick()
        if self.lasts:
            return
        assert stream.clock[self.writer] >= self.when, f"{what} does not wait for the stream that wrote its memory"
        # The tables' own threads wait for their stream before they let go of anything.
        waits = threading.current_thread().name.startswith("hotrow-")
        assert stream in self.announced or waits, f"{what} uses memory that its own stream may hand out again"


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", None)


def is_cuda(tensor):
    return isinstance(place_of(tensor), Memory)


def put(tensor, place):
    storage = tensor.untyped_storage()
    storage.place = place
    if isinstance(place, Memory) and storage.nbytes():
        _storages[storage.data_ptr()] = storage
    return tensor


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Propagation(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.overloadpacket.__name__
        given = _tensors(arguments, options)
        there = [tensor for tensor in given if is_cuda(tensor)]
        if there and name not in TAKE_HOST_TENSORS:
            assert not [t for t in given if t.ndim and place_of(t) in (None, PINNED)], f"{name} mixes devices"
        for tensor in there if not function.is_view and not name.startswith("new_") else ():
            place_of(tensor).use(name)
        if there and name in ("_local_scalar_dense", "nonzero"):
            current_stream().synchronize()
        result = function(*arguments, **options)
        for tensor in _tensors(result):
            if any(tensor.untyped_storage() is each.untyped_storage() for each in given):
                if function._schema.is_mutable and is_cuda(tensor):
                    place_of(tensor).wrote()
            elif there or all(place_of(each) == ANYWHERE for each in given):
                put(tensor, Memory() if there else ANYWHERE)
        return result


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_cuda):
        ctx.to_cuda = to_cuda
        copy = tensor.clone()
        if not to_cuda:
            current_stream().synchronize()
        return put(copy, Memory() if to_cuda else None)

    @staticmethod
    def backward(ctx, grad):
        return Transfer.apply(grad, not ctx.to_cuda), None


def _to(tensor, *arguments, copy=False, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    tensor = torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=copy)
    moves = device is not None and (device.type == "cuda") != is_cuda(tensor)
    return Transfer.apply(tensor, device.type == "cuda") if moves else tensor


def _numpy(tensor, *, force=False):
    if is_cuda(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return torch._C.TensorBase.numpy(_to(tensor.detach(), "cpu") if force else tensor, force=force)


def _factory(make):
    def call(*arguments, device=None, pin_memory=False, requires_grad=False, **options):
        tensor = make(*arguments, **options)
        if arguments and isinstance(arguments[0], torch.Tensor):
            return tensor if device is None else _to(tensor, device)
        tensor = _to(put(tensor, PINNED if pin_memory else None), device or "cpu")
        return tensor.requires_grad_(requires_grad)

    return call


def _kernel(name, function):
    def call(*arguments):
        tensors = _tensors(arguments)
        assert all(place_of(tensor) is not None for tensor in tensors), f"{name} is given pageable memory"
        storages = [tensor.untyped_storage() for tensor in tensors if is_cuda(tensor) and tensor.numel()]
        for described in arguments:
            if isinstance(described, np.ndarray) and described.dtype == np.int64:
                storages += filter(None, map(_storages.get, described.ravel().tolist()))
        with _disable_current_modes():
            contents = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]
            before = [each.clone() for each in contents]
            for storage in storages:
                storage.place.use(name)
            result = function(*arguments)
            for storage, now, then in zip(storages, contents, before, strict=True):
                if not torch.equal(now, then):
                    storage.place.wrote()
        return result

    return call


@contextlib.contextmanager
def pretend_cuda():
    run_thread, tolist, route = threading.Thread.run, torch.Tensor.tolist, operator.route

    def run(thread):
        with Propagation():
            run_thread(thread)

    def route_eagerly(arguments):
        with _disable_current_modes():
            return route(arguments)

    methods = {
        "device": property(lambda tensor: CUDA if is_cuda(tensor) else torch.device("cpu")),
        "is_cuda": property(is_cuda),
        "is_cpu": property(lambda tensor: not is_cuda(tensor)),
        "to": _to,
        "cuda": lambda tensor, device=None: _to(tensor, CUDA),
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "numpy": _numpy,
        "tolist": lambda tensor: tolist(_to(tensor.detach(), "cpu")),
        "record_stream": lambda tensor, stream: place_of(tensor).announced.add(stream),
    }
    runtime = {"Stream": Stream, "Event": Event, "stream": on_stream, "current_stream": current_stream}
    runtime |= {"current_device": lambda: 0, "set_device": lambda device: None}
    runtime["synchronize"] = lambda device=None: current_stream().synchronize()
    with pytest.MonkeyPatch.context() as patch:
        for owner, attributes in (torch.Tensor, methods), (torch.cuda, runtime):
            for name, value in attributes.items():
                patch.setattr(owner, name, value)
        for name in FACTORIES:
            patch.setattr(torch, name, _factory(getattr(torch, name)))
        for name, value in list(vars(kernels).items()):
            patch.setattr(kernels, name, "cuda" if name == "device_type" else _kernel(name, value))
        patch.setattr(kernels, "stream_number", lambda index: id(current_stream()))
        patch.setattr(threading.Thread, "run", run)
        patch.setattr(operator, "route", route_eagerly)
        with Propagation():
            place_of(zero_on(CUDA)).lasts = True
            yield
