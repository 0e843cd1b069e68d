"""The CPU back end: `hotrow.backend.Backend` over the Cython drivers in pyx/. It takes ndarrays and CPU tensors."""

from hotrow.cpu.attention import *
from hotrow.cpu.dense import *
from hotrow.cpu.embeddings import *
from hotrow.cpu.jagged import *
from hotrow.cpu.normalization import *
