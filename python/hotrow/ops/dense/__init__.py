"""The dense operators."""

from hotrow.ops.dense.interaction import dot_interaction
from hotrow.ops.dense.layers import PackedLayers
from hotrow.ops.dense.linear import linear
from hotrow.ops.dense.matmul import matmul
from hotrow.ops.dense.packing import PackedWeight, pack_weight
from hotrow.ops.dense.plan import GemmPlan, plan_gemm

__all__ = [
    "GemmPlan",
    "PackedLayers",
    "PackedWeight",
    "dot_interaction",
    "linear",
    "matmul",
    "pack_weight",
    "plan_gemm",
]
