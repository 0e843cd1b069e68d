from hotrow.cpu.runtime.pool cimport Block
from hotrow.cpu.store.log cimport RowLog


# A `Row` for each id, which points into `records` unless that is None. `tables` is one number, or one for each id.
cdef Block describe_rows(RowLog log, tables, ids, records, bint writable)
