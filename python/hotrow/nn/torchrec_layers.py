"""TorchRec's layers that `hotrow.optimize` swaps. Importing this module imports TorchRec."""

from typing import Any

import torch
from torchrec.models import dlrm
from torchrec.modules import mlp

from hotrow.nn.inputs import needs_torch
from hotrow.nn.sequential import fusable_activation
from hotrow.ops.dense.interaction import dot_interaction


class SparseArch(dlrm.SparseArch):  # type: ignore[misc]
    def forward(self, features: Any) -> torch.Tensor:
        pooled = self.embedding_bag_collection(features)
        if needs_torch(pooled) or pooled.keys() != self.sparse_feature_names:
            by_name = pooled.to_dict()
            values = torch.cat([by_name[name] for name in self.sparse_feature_names], 1)
        else:  # TorchRec would split these and join them again
            values = pooled.values()
        return values.reshape(-1, self.F, self.D)


class InteractionArch(dlrm.InteractionArch):  # type: ignore[misc]
    def forward(self, dense_features: torch.Tensor, sparse_features: torch.Tensor) -> torch.Tensor:
        if self.F <= 0 or needs_torch(dense_features) or needs_torch(sparse_features):
            return super().forward(dense_features, sparse_features)
        dtype = torch.promote_types(dense_features.dtype, sparse_features.dtype)
        joined = dot_interaction(sparse_features, dense=dense_features.to(dtype))
        earlier, later = self.triu_indices  # TorchRec lists the pairs by their earlier feature, and we by the later
        dim = dense_features.shape[1]
        places = torch.cat([torch.arange(dim, device=later.device), dim + later * (later - 1) // 2 + earlier])
        return joined.gather(1, places.expand_as(joined))


class Perceptron(mlp.Perceptron):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if activation := fusable_activation(self._linear, self._activation_fn):
            return self._linear.with_activation(input, activation)
        return super().forward(input)


REPLACEMENTS = {dlrm.SparseArch: SparseArch, dlrm.InteractionArch: InteractionArch, mlp.Perceptron: Perceptron}
