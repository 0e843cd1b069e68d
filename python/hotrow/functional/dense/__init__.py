"""The dense operators."""

from hotrow.functional.dense.interaction import dot_interaction
from hotrow.functional.dense.layers import PackedLayers
from hotrow.functional.dense.linear import linear
from hotrow.functional.dense.matmul import matmul
from hotrow.functional.dense.packing import PackedWeight, pack_weight
from hotrow.functional.dense.plan import GemmPlan, plan_gemm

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
