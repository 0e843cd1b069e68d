"""How drivers see their arguments and make their results: ndarrays and CPU tensors alike, as pointers and strides."""

cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

cimport hotrow.cpu.runtime.dlpack as dlpack
from hotrow.cpu.runtime.copying cimport copy_contiguously
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, INT32, OTHER_DTYPE, dtype_bytes
from hotrow.cpu.runtime.pool cimport Block, allocate, give_back, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.views cimport MAX_DIMS, Matrix, View

import sys

import numpy as np

from hotrow.cpu.runtime.pool import require_room

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(type subtype, cnp.dtype descr, int ndim, const cnp.npy_intp* shape,
                                const cnp.npy_intp* strides, void* data, int flags, void* prototype)


# In the order of dtypes.h. NumPy knows bfloat16 by name once ml_dtypes is imported.
cdef tuple _NAMES = ("float32", "bfloat16", "float16", "int32", "int64")
cdef dlpack.ElementType _ELEMENTS[5]
for code in range(<int>OTHER_DTYPE):
    _ELEMENTS[code].code = dlpack.DL_INT if code >= INT32 else dlpack.DL_BFLOAT if code == BFLOAT16 else dlpack.DL_FLOAT
    _ELEMENTS[code].bits = 8 * dtype_bytes(code)
    _ELEMENTS[code].lanes = 1

cdef int64_t _NOWHERE[1]
cdef dict _numpy_codes = {}
cdef list _numpy_dtypes = [None] * len(_NAMES)
cdef const dlpack.Exchange* _torch_exchange = NULL
cdef object _tensor_type = None


cdef const dlpack.Exchange* _exchange(object tensor) except NULL:
    """Other libraries have such a table too, and each one's functions crash on the objects of another."""
    global _torch_exchange, _tensor_type
    if _tensor_type is None:
        _tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if not (isinstance(_tensor_type, type) and PyObject_TypeCheck(tensor, <PyTypeObject*>_tensor_type)):
        raise TypeError(f"expected a NumPy array or a torch tensor, not {type(tensor).__name__}")
    if _torch_exchange == NULL:
        capsule = getattr(_tensor_type, "__dlpack_c_exchange_api__", None)
        if capsule is None:
            raise TypeError(f"expected a NumPy array or a tensor of torch 2.11 or later, not {type(tensor).__name__}")
        _torch_exchange = <const dlpack.Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return _torch_exchange


cdef int _set_shape(View* out, int ndim, const int64_t* shape) except -1:
    if ndim > MAX_DIMS:
        raise ValueError(f"arrays may have at most {<int>MAX_DIMS} axes, not {ndim}")
    out.ndim = ndim
    out.size = 1
    for axis in range(ndim):
        out.shape[axis] = shape[axis]
        out.size *= shape[axis]
    return 0


cdef int _require_room_for_copy(int64_t size, int64_t itemsize) except -1:
    """With zero strides, an array can be of any size."""
    if size >= 1 << 16:
        require_room(<object>size * itemsize)
    return 0


cdef object _view_ndarray(cnp.ndarray array, View* out):
    cdef int axis
    out.itemsize = cnp.PyArray_ITEMSIZE(array)
    _set_shape(out, array.ndim, <int64_t*>array.shape)
    cdef bint usable = cnp.PyArray_ISBEHAVED_RO(array)
    if array.descr.flags & 1 or out.itemsize == 0:
        raise TypeError(f"arrays of dtype {array.descr} are not supported")
    for axis in range(out.ndim):
        out.strides[axis] = array.strides[axis] // out.itemsize
        usable &= array.strides[axis] % out.itemsize == 0
    if not usable:
        _require_room_for_copy(out.size, out.itemsize)
        return _view_ndarray(np.array(array, dtype=array.descr.newbyteorder("="), order="C"), out)
    code = _numpy_codes.get(array.descr)
    if code is None:
        name = array.descr.name
        code = _numpy_codes[array.descr] = _NAMES.index(name) if name in _NAMES else <int>OTHER_DTYPE
    out.dtype = code
    out.data = array.data
    return array


cdef int _refuse_unreadable(object given) except -1:
    """Raises if `given` is of a kind that has no elements at an address and strides."""
    if given.is_nested or str(given.layout) != "torch.strided":
        raise TypeError(f"expected a dense tensor, not a {'nested' if given.is_nested else given.layout} one") from None
    if not given.is_cpu:
        raise ValueError(f"expected a tensor on the CPU, not on {given.device}") from None
    return 0


cdef object _view_tensor(object tensor, View* out):
    cdef dlpack.Tensor described
    cdef const dlpack.Exchange* exchange = _exchange(tensor)
    try:
        # DLPack describes the memory, which torch may have negated or conjugated lazily.
        if tensor.is_neg():
            _require_room_for_copy(tensor.numel(), tensor.itemsize)
            tensor = tensor.resolve_neg()
        exchange.describe(<PyObject*>tensor, &described)
    except RuntimeError:
        _refuse_unreadable(tensor)
        raise
    if described.device_type != dlpack.DL_CPU and described.device_type != dlpack.DL_PINNED:
        raise ValueError(f"expected a tensor on the CPU, not on {tensor.device}")
    _set_shape(out, described.ndim, described.shape)
    if described.data == NULL and out.size:
        raise ValueError(f"this {type(tensor).__name__} has no memory behind it")
    memcpy(out.strides, described.strides, out.ndim * sizeof(int64_t))
    # An empty tensor has no address, but memcpy must not be given NULL even to copy nothing.
    out.data = <char*>_NOWHERE if described.data == NULL else <char*>described.data + described.byte_offset
    out.itemsize = described.element.bits // 8
    out.dtype = 0
    while out.dtype < OTHER_DTYPE and (
        _ELEMENTS[out.dtype].code != described.element.code or _ELEMENTS[out.dtype].bits != described.element.bits
    ):
        out.dtype += 1
    if out.dtype == OTHER_DTYPE and tensor.is_conj():
        return _view_tensor(tensor.resolve_conj(), out)
    return tensor


cdef object view(object array, View* out):
    if array is None:
        memset(out, 0, sizeof(View))
        return None
    return _view_ndarray(array, out) if cnp.PyArray_Check(array) else _view_tensor(array, out)


cdef bint _flattens(const View* array, int axes, int64_t* stride) noexcept:
    """Whether the first `axes` axes can be walked with one stride, which is then stored."""
    cdef int64_t span = 1
    cdef int axis
    for axis in range(axes - 1, -1, -1):
        if array.shape[axis] == 1 or array.size == 0:
            continue
        if span == 1:
            stride[0] = array.strides[axis]
        elif array.strides[axis] != stride[0] * span:
            return False
        span *= array.shape[axis]
    return True


cdef object _contiguous_copy(object array):
    cdef View source
    cdef char* data
    array = view(array, &source)
    copy = empty(array, source.ndim, source.shape, SAME_DTYPE, &data)
    copy_contiguously(&source, data)
    return copy


cdef object contiguous(object array, View* out):
    cdef int64_t stride = 1
    array = view(array, out)
    if _flattens(out, out.ndim, &stride) and stride == 1:
        return array
    return view(_contiguous_copy(array), out)


cdef object view_and_matrix(object array, View* whole, Matrix* out):
    array = view(array, whole)
    cdef int last = whole.ndim - 1
    out.data, out.dtype, out.itemsize = whole.data, whole.dtype, whole.itemsize
    out.cols = whole.shape[last] if whole.ndim else whole.size
    out.col_stride = whole.strides[last] if out.cols > 1 and whole.size else 1
    out.rows = 1
    for axis in range(last):
        out.rows *= whole.shape[axis]
    out.row_stride = out.cols
    if _flattens(whole, last, &out.row_stride):
        return array
    return view_and_matrix(_contiguous_copy(array), whole, out)


cdef object matrix(object array, Matrix* out):
    cdef View whole
    return view_and_matrix(array, &whole, out)


cdef object rows(object array, Matrix* out):
    array = matrix(array, out)
    return array if out.col_stride == 1 else matrix(_contiguous_copy(array), out)


cdef int64_t _bytes_for(int ndim, const int64_t* shape, int64_t itemsize) except -1:
    cdef double extent = itemsize
    cdef int axis
    for axis in range(ndim):
        extent *= max(shape[axis], 1)
        if shape[axis] < 0:
            raise ValueError(f"an array cannot have an axis of length {shape[axis]}")
    if extent > 2.0 ** 62:
        raise MemoryError(f"cannot allocate an array of shape {tuple([shape[axis] for axis in range(ndim)])}")
    for axis in range(ndim):
        itemsize *= shape[axis]
    return itemsize


cdef object _empty_ndarray(cnp.dtype descr, int ndim, const int64_t* shape, char** data):
    cdef Block block = new_block(_bytes_for(ndim, shape, descr.itemsize))
    data[0] = block.data
    Py_INCREF(descr)  # NumPy steals this reference
    array = PyArray_NewFromDescr(
        cnp.ndarray, descr, ndim, <const cnp.npy_intp*>shape, NULL, block.data, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, block)
    return array


cdef void _delete_tensor(dlpack.ManagedTensor* managed) noexcept nogil:
    give_back(managed)


cdef object _empty_tensor(const dlpack.Exchange* exchange, dlpack.ElementType element, int ndim, const int64_t* shape,
                          char** data):
    """One block holds the descriptor, the shape, the strides and the elements."""
    cdef int64_t front = round_up(sizeof(dlpack.ManagedTensor) + 2 * ndim * sizeof(int64_t), 64)
    cdef dlpack.ManagedTensor* managed = <dlpack.ManagedTensor*>allocate(
        front + _bytes_for(ndim, shape, element.bits // 8)
    )
    cdef int64_t* extents = <int64_t*>(managed + 1)
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(ndim - 1, -1, -1):
        extents[axis] = shape[axis]
        extents[ndim + axis] = stride
        stride *= max(shape[axis], 1)
    data[0] = <char*>managed + front
    managed[0] = dlpack.ManagedTensor(
        1, 0, NULL, _delete_tensor, 0,
        dlpack.Tensor(data[0], dlpack.DL_CPU, 0, ndim, element, extents, extents + ndim, 0),
    )
    cdef PyObject* adopted
    exchange.adopt(managed, &adopted)
    tensor = <object>adopted
    Py_DECREF(tensor)
    return tensor


cdef object empty(object like, int ndim, const int64_t* shape, int dtype, char** data):
    cdef dlpack.Tensor described
    if not cnp.PyArray_Check(like):
        if dtype == SAME_DTYPE:
            _exchange(like).describe(<PyObject*>like, &described)
        else:
            described.element = _ELEMENTS[dtype]
        return _empty_tensor(_exchange(like), described.element, ndim, shape, data)
    if dtype == SAME_DTYPE:
        descr = (<cnp.ndarray>like).descr
        if not cnp.PyArray_ISNOTSWAPPED(like):
            descr = descr.newbyteorder("=")
        return _empty_ndarray(descr, ndim, shape, data)
    if _numpy_dtypes[dtype] is None:
        _numpy_dtypes[dtype] = np.dtype(_NAMES[dtype])
    return _empty_ndarray(_numpy_dtypes[dtype], ndim, shape, data)
