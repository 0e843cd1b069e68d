"""The CPU back end: `hotrow.backend.Backend` over the Cython drivers in pyx/. It takes ndarrays and CPU tensors."""

from hotrow.cpu.attention.backward import jagged_attention_backward, jagged_attention_with_options_backward
from hotrow.cpu.attention.forward import jagged_attention
from hotrow.cpu.attention.products import jagged_dense_bmm, jagged_jagged_bmm
from hotrow.cpu.dense.activation import activation_backward, sum_rows
from hotrow.cpu.dense.dropout import dropout
from hotrow.cpu.dense.entry_points import linear, linear_keeping_input, matmul, packed_linear
from hotrow.cpu.dense.interaction import (
    dot_interaction,
    dot_interaction_backward,
    joined_interaction,
    joined_interaction_backward,
)
from hotrow.cpu.dense.packed import pack_weight
from hotrow.cpu.embeddings.bounds import check_bounds, find_bad_ids, snapshot_ids
from hotrow.cpu.embeddings.grouping import group_by_row
from hotrow.cpu.embeddings.lookup import lookup_into, lookup_rows, weight_gradients
from hotrow.cpu.embeddings.placing import locate_rows, row_cache, table_arrays, turn
from hotrow.cpu.embeddings.rows import initial_records, initialize_tables, read_records, write_rows
from hotrow.cpu.embeddings.update import check_gradient, sum_by_row, sum_into, update_rows
from hotrow.cpu.jagged.padded import (
    dense_to_jagged,
    jagged_dense_add,
    jagged_dense_mul,
    jagged_padded_product,
    jagged_to_padded_dense,
)
from hotrow.cpu.jagged.reduce import jagged_max_backward, jagged_positions, jagged_reduce, jagged_repeat
from hotrow.cpu.jagged.select import jagged_index_select, jagged_index_select_backward, lengths_to_offsets
from hotrow.cpu.jagged.softmax import jagged_softmax, jagged_softmax_backward
from hotrow.cpu.normalization.reduction import (
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
    softmax,
    softmax_backward,
)
from hotrow.cpu.retrieval.cross_entropy import linear_cross_entropy, linear_cross_entropy_backward
from hotrow.cpu.retrieval.gather import gather_dot, gather_dot_backward
from hotrow.cpu.retrieval.top_k import packed_top_k, top_k

jagged_attention_with_options = jagged_attention  # one driver takes both
