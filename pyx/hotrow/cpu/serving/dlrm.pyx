"""A DLRM's request, from ids to scores, with the GIL released at most once.

It runs the drivers that separate calls run, and so gives their bits. Nothing here raises over an argument: what is
unusual or wrong gives None, and is left to those calls.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from hotrow.cpu.cache.rowcache cimport look_up_through, prepare_lease
from hotrow.cpu.dense.chain cimport Chain, Plan, plan_chain, run_chain, threads_for
from hotrow.cpu.embeddings.lookup cimport Lookup, run_lookup
from hotrow.cpu.embeddings.queries cimport (
    Feature, QueryView, Slices, Window, cut_into_slices, data_of, first_position, id_count, joined_shape, spec_of,
    split_window,
)
from hotrow.cpu.embeddings.specs cimport Addressing, TableSpec
from hotrow.cpu.kernels.bounds cimport BoundsKernels
from hotrow.cpu.kernels.gemm_types cimport float_matrix
from hotrow.cpu.runtime.arrays cimport empty, rows
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT64
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.views cimport Matrix
from hotrow.cpu.serving.turns cimport await_turn, end_turn

cnp.import_array()


cdef enum:
    # In multiplications. Handing the GIL to another core, with all that Python touches, takes longer than this.
    BRIEF_WORK = 400_000
    WORK_PER_BYTE = 4  # of a lookup

cdef struct Request:
    Lookup lookup
    const Chain* bottom
    const Chain* top
    Matrix numbers
    Matrix* parts  # the bottom's outputs, and the pooled features
    char* scratch
    char* scores

cdef const BoundsKernels* kernels = <const BoundsKernels*>load_kernels("bounds")


@cython.final
cdef class Stack:
    """Packed layers, with the plan of their last call: making one costs as much as a small model's arithmetic."""

    cdef tuple layers
    cdef int64_t in_features
    cdef str dtype
    cdef double weight_count
    cdef bint stays  # torch moves a tensor's memory when it is sent to another process
    cdef Plan last
    cdef int64_t last_width

    def __cinit__(self, tuple layers not None, int64_t in_features, str dtype not None, double weight_count):
        self.layers, self.in_features, self.dtype, self.weight_count = layers, in_features, dtype, weight_count
        self.stays = True
        for words, _, bias, _, _ in layers:
            self.stays &= cnp.PyArray_Check(words) and (bias is None or cnp.PyArray_Check(bias))

    cdef Plan plan(self, const Matrix* parts, bint interact):
        """For one float32 input, or for two that interact. A stack serves one of the two, after the same first part."""
        cdef int threads = threads_for(parts.rows, self.weight_count)
        cdef int64_t width = parts[interact].cols
        cdef Plan plan = self.last
        if plan is None or plan.chain.out.rows != parts.rows or plan.threads != threads or self.last_width != width:
            plan = plan_chain(parts, 1 + interact, self.layers, self.in_features, self.dtype, self.weight_count,
                              interact, threads)
            if self.stays:
                self.last_width = width
                self.last = plan
        return plan


cdef bint _has_bad_ids(const QueryView* query) noexcept nogil:
    cdef int64_t feature
    for feature in range(query.feature_count):
        if kernels.any_bad_id(<const char*>(query.indices + first_position(query, feature)), INT64,
                              id_count(query, feature), spec_of(query, feature).rows):
            return True
    return False


cdef bint _run(const Request* request, object lease, bint holds_gil) except -1 nogil:
    if _has_bad_ids(request.lookup.query):
        return False
    if lease is None:
        run_lookup(&request.lookup)
    elif not look_up_through(lease, &request.lookup, holds_gil):
        return False
    run_chain(request.bottom, &request.numbers, request.parts.data, request.scratch)
    run_chain(request.top, request.parts, request.scores, request.scratch)
    return True


cdef bint _all_have(const QueryView* query, int64_t bags) noexcept:
    cdef int64_t feature
    for feature in range(query.feature_count):
        if query.features[feature].bags != bags:
            return False
    return True


cdef inline bint _is_float_matrix(object given) noexcept:
    return (cnp.PyArray_CheckExact(given) and cnp.PyArray_NDIM(<cnp.ndarray>given) == 2
            and cnp.PyArray_TYPE(<cnp.ndarray>given) == cnp.NPY_FLOAT32)


cdef inline int64_t _bytes_of(const Matrix* matrix) noexcept:
    return round_up(matrix.rows * matrix.cols * matrix.itemsize, 64)


@cython.final
cdef class Dlrm:
    cdef Stack bottom, top

    def __cinit__(self, bottom, top):
        self.bottom, self.top = Stack(*bottom), Stack(*top)

    def score(self, dense, tuple ids not None, addressing, cache=None, gate=None):
        specs, features, indices, offsets, weights = ids
        cdef QueryView query = QueryView(
            <TableSpec*>data_of(specs), len(specs), <Feature*>data_of(features), len(features),
            <int64_t*>data_of(indices), len(indices), <int64_t*>data_of(offsets), <float*>data_of(weights),
        )
        if not (_is_float_matrix(dense) and len(dense) and _all_have(&query, len(dense))):
            return None
        cdef Matrix numbers
        dense = rows(dense, &numbers)
        cdef Plan bottom = self.bottom.plan(&numbers, False)
        if bottom is None:
            return None
        cdef int64_t shape[2]
        joined_shape(&query, shape)
        cdef Matrix[2] parts = [bottom.chain.out, float_matrix(NULL, shape[0], shape[1], shape[1])]
        cdef Plan top = self.top.plan(parts, True)
        if top is None:
            return None

        cdef int64_t scratch_bytes = max(bottom.chain.team * bottom.chain.scratch_each,
                                         top.chain.team * top.chain.scratch_each)
        cdef Block scratch = new_block(
            scratch_bytes + _bytes_of(parts) + _bytes_of(parts + 1) + query.feature_count * sizeof(Window)
            + (0 if cache is None else query.size * sizeof(int64_t))
        )
        parts[0].data = scratch.data + scratch_bytes
        parts[1].data = parts[0].data + _bytes_of(parts)
        cdef Window* windows = <Window*>(parts[1].data + _bytes_of(parts + 1))
        cdef int64_t* places = <int64_t*>(windows + query.feature_count)
        split_window(&query, Window(parts[1].data, shape[1], FLOAT32), windows)
        cdef Slices slices = cut_into_slices(&query, shape[1] if query.feature_count > 1 else 0)
        cdef Lookup lookup = Lookup(&query, slices.cut, <Addressing*>data_of(addressing), query.indices, windows, NULL,
                                    NULL)
        lease = None
        if cache is not None:
            lease, lookup.places = prepare_lease(cache, gate, &query, places), places
        cdef Request request = Request(lookup, &bottom.chain, &top.chain, numbers, &parts[0], scratch.data, NULL)
        shape[1] = top.chain.out.cols
        scores = empty(dense, 2, shape, FLOAT32, &request.scores)

        cdef bint done
        if bottom.chain.work + top.chain.work + WORK_PER_BYTE * lookup.cut.cost < BRIEF_WORK:
            done = _run(&request, lease, True)
        else:
            with nogil:
                end_turn()
                done = _run(&request, lease, False)
                await_turn()
        return scores if done else None
