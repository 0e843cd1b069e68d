"""TorchRec's layers that `hotrow.optimize` swaps. Importing this module imports TorchRec."""

import torch
from torchrec.models import dlrm

from hotrow.nn.inputs import needs_torch
from hotrow.ops.dense.interaction import dot_interaction


class InteractionArch(dlrm.InteractionArch):  # type: ignore[misc]
    def forward(self, dense_features: torch.Tensor, sparse_features: torch.Tensor) -> torch.Tensor:
        if self.F <= 0 or needs_torch(dense_features) or needs_torch(sparse_features):
            return super().forward(dense_features, sparse_features)
        pairs = dot_interaction(torch.cat((dense_features.unsqueeze(1), sparse_features), 1))
        earlier, later = self.triu_indices  # TorchRec lists the pairs by their earlier feature, and we by the later
        places = later * (later - 1) // 2 + earlier
        return torch.cat((dense_features, pairs.gather(1, places.expand_as(pairs))), 1)


REPLACEMENTS = {dlrm.InteractionArch: InteractionArch}
