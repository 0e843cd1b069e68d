"""The CPU back end's embedding tables. `hotrow.backend.embeddings` says what each function computes."""

from hotrow.cpu.embeddings.bounds import check_bounds, find_bad_ids, snapshot_ids
from hotrow.cpu.embeddings.grouping import group_by_row
from hotrow.cpu.embeddings.lookup import lookup_into, lookup_rows, weight_gradients
from hotrow.cpu.embeddings.placing import row_cache, table_arrays, turn
from hotrow.cpu.embeddings.queries import places_by_id
from hotrow.cpu.embeddings.rows import initial_records, initialize_tables, read_records, write_rows
from hotrow.cpu.embeddings.update import sum_by_row, sum_into, update_rows

__all__ = [
    "check_bounds",
    "find_bad_ids",
    "group_by_row",
    "initial_records",
    "initialize_tables",
    "lookup_into",
    "lookup_rows",
    "places_by_id",
    "read_records",
    "row_cache",
    "snapshot_ids",
    "sum_by_row",
    "sum_into",
    "table_arrays",
    "turn",
    "update_rows",
    "weight_gradients",
    "write_rows",
]
