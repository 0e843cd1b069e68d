from collections.abc import Mapping
from typing import Any

from hotrow.arrays import Array

def are_host_indices(*arrays: Any) -> bool: ...
def join_features(features: Mapping[str, Any]) -> tuple[Array, Array, dict[str, tuple[int, int]], bool] | None: ...
