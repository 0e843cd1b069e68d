from hotrow.cpu.embeddings.queries cimport Cut, QueryView


cdef class Sources:
    # For each position of a query, the float32 row that is the gradient of its weighted table row.
    cdef const float** rows
    cdef list held


cdef Sources locate_gradients(const QueryView* query, Cut cut, object gradients)
