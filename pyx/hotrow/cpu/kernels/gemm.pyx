"""The table of GEMM kernels, which are written in the gemm_*.pxd files."""

from cpython.pycapsule cimport PyCapsule_New

from hotrow.cpu.kernels.gemm_dots cimport multiply_rows
from hotrow.cpu.kernels.gemm_packing cimport narrow_rows, pack, pack_pairs, quantize_panel, quantize_rows
from hotrow.cpu.kernels.gemm_tiles cimport TILE_COLS, TILE_ROWS, multiply
from hotrow.cpu.kernels.gemm_tiny cimport multiply_tiny
from hotrow.cpu.kernels.simd cimport LANES
from hotrow.cpu.kernels.simd_dot cimport NATIVE_DOT


cdef GemmKernels kernels
kernels.lanes = LANES
kernels.tile_rows = TILE_ROWS
kernels.tile_cols = TILE_COLS
kernels.native_dot = NATIVE_DOT
kernels.multiply = multiply
kernels.multiply_rows = multiply_rows
kernels.multiply_tiny = multiply_tiny
kernels.pack = pack
kernels.pack_pairs = pack_pairs
kernels.narrow_rows = narrow_rows
kernels.quantize_panel = quantize_panel
kernels.quantize_rows = quantize_rows

table = PyCapsule_New(&kernels, NULL, NULL)
