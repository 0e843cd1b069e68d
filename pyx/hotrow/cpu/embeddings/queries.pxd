from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.embeddings.specs cimport POOL_NONE, TableSpec


cdef struct Feature:
    int64_t table
    int64_t pooling
    int64_t first_bag
    int64_t bags

cdef struct QueryView:
    const TableSpec* specs
    int64_t table_count
    const Feature* features  # in order of table
    int64_t feature_count
    const int64_t* indices
    int64_t size
    const int64_t* offsets
    const float* weights

cdef struct GroupsView:
    const int64_t* table_starts
    const int64_t* ids
    int64_t count
    const int32_t* starts
    const int32_t* positions

cdef struct Slice:
    # Some of a feature's output rows: its bags, or its ids if it is unpooled.
    int64_t feature
    int64_t first
    int64_t count
    int64_t begin  # their positions
    int64_t end
    const int64_t* offsets  # of these bags; NULL if unpooled

cdef struct Window:
    # Where a feature's output rows, or their gradients, are.
    char* data
    int64_t stride  # in elements
    int dtype

cdef struct Cut:
    # A query cut into slices of bounded cost. Task t takes the slices [task_starts[t], task_starts[t + 1]).
    Slice* slices
    int64_t count
    int64_t* task_starts
    int64_t tasks
    int64_t cost  # of all of them, in bytes moved
    int team


cdef class Slices:
    cdef object memory
    cdef Cut cut


cdef QueryView view_query(object query) except *
cdef GroupsView view_groups(object groups) except *
cdef void* data_of(object array) except? NULL
cdef object new_vector(int64_t size, int dtype, void* data)
cdef Slices cut_into_slices(const QueryView* query, int64_t shared_width=*)
cdef void joined_shape(const QueryView* query, int64_t* shape) noexcept
cdef void split_window(const QueryView* query, Window joined, Window* windows) noexcept
cdef object id_places_of(object query, object rows)


cdef inline int64_t first_position(const QueryView* query, int64_t feature) noexcept nogil:
    return query.offsets[query.features[feature].first_bag]


cdef inline int64_t id_count(const QueryView* query, int64_t feature) noexcept nogil:
    cdef const int64_t* offsets = query.offsets + query.features[feature].first_bag
    return offsets[query.features[feature].bags] - offsets[0]


cdef inline int64_t output_rows(const QueryView* query, int64_t feature) noexcept nogil:
    return id_count(query, feature) if query.features[feature].pooling == POOL_NONE else query.features[feature].bags


cdef inline const TableSpec* spec_of(const QueryView* query, int64_t feature) noexcept nogil:
    return query.specs + query.features[feature].table
