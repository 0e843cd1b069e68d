"""From arrays of ids and records to the `Row`s that a log reads and appends."""

from libc.stdint cimport int64_t

from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.pool cimport new_block
from hotrow.cpu.runtime.views cimport View
from hotrow.cpu.store.types cimport Row

import numpy as np


cdef Block describe_rows(RowLog log, tables, ids, records, bint writable):
    cdef View table_view, id_view, record_view
    tables, ids = contiguous(np.asarray(tables, np.int64), &table_view), contiguous(ids, &id_view)
    if id_view.dtype != INT64 or id_view.ndim != 1:
        raise TypeError("ids must be a vector of int64")
    if table_view.ndim and table_view.size != id_view.size:
        raise ValueError("there must be one table, or one for each id")
    cdef const int64_t* numbers = <int64_t*>table_view.data
    cdef int64_t i, size = 0
    record_view.data = NULL
    if records is not None:
        if not records.flags.c_contiguous or records.dtype != np.uint8 or (writable and not records.flags.writeable):
            raise TypeError("records must be a contiguous array of uint8")
        contiguous(records, &record_view)
        size = records.shape[1] if record_view.ndim == 2 and len(records) == id_view.size else -1
    for i in range(table_view.size):
        if not 0 <= numbers[i] < log.table_count:
            raise IndexError(f"the store has no table {numbers[i]}")
        if records is not None and size != log.tables[numbers[i]].record_bytes:
            shape = id_view.size, log.tables[numbers[i]].record_bytes
            raise ValueError(f"records must have shape {shape}, not {records.shape}")
    cdef Block block = new_block(id_view.size * sizeof(Row))
    for i in range(id_view.size):
        (<Row*>block.data)[i] = Row(
            (<int64_t*>id_view.data)[i], record_view.data + i * size, numbers[i if table_view.ndim else 0], False, 0
        )
    return block
