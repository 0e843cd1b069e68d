from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.queries cimport Cut, QueryView, Window
from hotrow.cpu.embeddings.specs cimport Addressing


cdef struct Lookup:
    const QueryView* query
    Cut cut
    const Addressing* addressing
    const int64_t* places  # one for each id
    const Window* windows  # for a lookup
    const float** sources  # these two for the weights' gradient
    float* dots


cdef void run_lookup(const Lookup* job) noexcept nogil
