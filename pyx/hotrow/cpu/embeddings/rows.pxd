from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.specs cimport TableSpec


# Writes a row's first weights and state. Any thread may call it.
cdef void initialize_record(const TableSpec* spec, int64_t id, char* record) noexcept nogil
