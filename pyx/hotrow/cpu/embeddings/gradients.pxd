from hotrow.cpu.embeddings.queries cimport Cut, QueryView


cdef class Sources:
    # For each position of a query, the float32 row that is the gradient of its weighted table row.
    cdef const float** rows
    cdef list held
    cdef bint harmless  # every gradient and per-sample weight was screened, and is below the limit


# Nothing is screened unless there is a `limit` above 0.
cdef Sources locate_gradients(const QueryView* query, Cut cut, object gradients, float limit=*)
