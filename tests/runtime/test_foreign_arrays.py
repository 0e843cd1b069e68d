"""An object of another library is refused, even if it has DLPack's exchange table, as tvm-ffi's tensors do."""

import pytest

from tests.support import run_python

PROGRAM = """
import ctypes
import sys

import hotrow as hr

name, table = b"dlpack_exchange_api", (ctypes.c_void_p * 16)()
new_capsule = ctypes.pythonapi.PyCapsule_New
new_capsule.restype, new_capsule.argtypes = ctypes.py_object, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]

class Foreign:
    __dlpack_c_exchange_api__ = new_capsule(table, name, None)

class Lookalike(Foreign):
    def is_neg(self):
        return False

def foreign():
    for kind in Foreign, Lookalike:
        for function in hr.softmax, hr.lengths_to_offsets, hr.cpu.softmax:
            try:
                function(kind())
            except TypeError as error:
                assert "torch tensor" in str(error) and f", not {kind.__name__}" in str(error), error
            else:
                raise AssertionError

def load():
    import torch

def tensor():
    import torch
    assert hr.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]

for step in sys.argv[1:]:
    globals()[step]()
"""


@pytest.mark.parametrize("steps", ["foreign load foreign tensor", "tensor foreign tensor"])
def test_it_is_refused_and_tensors_still_work(steps):
    run_python(*steps.split(), code=PROGRAM)
