"""The CUDA back end: `hotrow.backend.Backend` over the kernels in csrc/ and torch's own. It takes CUDA tensors."""

from hotrow.gpu.attention import *
from hotrow.gpu.batches import *
from hotrow.gpu.bounds import *
from hotrow.gpu.cache_lines import *
from hotrow.gpu.dense import *
from hotrow.gpu.embeddings import *
from hotrow.gpu.jagged import *
from hotrow.gpu.jagged_reduce import *
from hotrow.gpu.normalization import *
from hotrow.gpu.packing import *
from hotrow.gpu.products import *
from hotrow.gpu.queries import *
from hotrow.gpu.retrieval import *
from hotrow.gpu.table_search import *
