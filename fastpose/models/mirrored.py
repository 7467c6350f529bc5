"""A depth model that also looks at the mirror image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate


class Mirrored(DepthModel):
    """Averages a recurrent model's poses for a recording and for its mirror image. `order` is the skeleton's mirror.

    The two run as one batch. Their features lie side by side, and their states follow each other on the first axis.
    """

    order: Tensor
    signs: Tensor

    def __init__(self, model: DepthModel, order: Sequence[int]):
        super().__init__()
        self.model, self.bidirectional = model, model.bidirectional
        self.register_buffer("order", torch.tensor(order, device="cpu"))
        self.register_buffer("signs", torch.tensor([-1, 1, 1], dtype=torch.float32, device="cpu"))

    def features(self, crops: Tensor) -> Tensor:
        both = self.model.features(torch.cat([crops, crops.flip(2)]))
        return torch.cat(both.unflatten(0, (2, -1)).unbind(), 1)

    def estimate(self, features: Tensor, state: Tensor | None = None) -> tuple[Estimate, Tensor | None]:
        state = None if state is None else torch.cat(state.chunk(2), -2)
        (offsets, spread), state = self.model.estimate(torch.cat(features.chunk(2, 2)), state)
        assert state is not None
        plain, mirrored = offsets.unflatten(0, (2, -1))
        offsets = (plain + self.signs * mirrored.index_select(2, self.order)) / 2
        if spread is not None:
            plain, mirrored = spread.unflatten(0, (2, -1))
            spread = (plain + mirrored.index_select(2, self.order)) / 2
        return Estimate(offsets, spread), torch.cat(state.unflatten(-2, (2, -1)).unbind(-3))
