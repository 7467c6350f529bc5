"""The thesis's convolutional trunk."""

import torch
from torch import Tensor, nn

from fastpose.nn import ConvReluPool, Linear
from fastpose.nn.standardise import Standardise

CROP_SHAPE = (120, 60)
FEATURES = 1024
_STAGES = ((1, 64, 9), (64, 128, 3), (128, 128, 3))  # channels in, channels out, kernel
_POOLED_PIXELS = 12 * 5


class Trunk(nn.Module):
    """(N, 120, 60) crops to (N, 1024) features: three unpadded stages and a dense layer, 8,092,032 parameters.

    `dropout` follows the first pool. With `standardise`, batch normalisation without parameters follows every
    pool; `fold` then moves it into the next layer's weights, which leaves the thesis's network.
    """

    width = FEATURES

    def __init__(self, dropout: float = 0.0, standardise: bool = True):
        super().__init__()
        self.stages = nn.ModuleList(
            ConvReluPool(*sizes, dropout=0.0 if index else dropout) for index, sizes in enumerate(_STAGES)
        )
        self.norms = nn.ModuleList(
            Standardise(channels) if standardise else nn.Identity() for _, channels, _ in _STAGES
        )
        self.dense = Linear(_POOLED_PIXELS * _STAGES[-1][1], FEATURES)

    def forward(self, crops: Tensor) -> Tensor:
        maps = crops[:, None]
        for stage, norm in zip(self.stages, self.norms, strict=True):
            maps = norm(stage(maps))
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu_()

    @torch.no_grad()
    def fold(self) -> None:
        """Exact in evaluation mode, since no layer pads its input."""
        for index, layer in enumerate([*self.stages[1:], self.dense]):
            norm = self.norms[index]
            if not isinstance(norm, Standardise):
                continue
            weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
            channels_last = (
                weight.movedim(1, -1) if weight.ndim == 4 else weight.view(len(weight), _POOLED_PIXELS, -1)
            )
            channels_last *= (norm.running_var + norm.eps).rsqrt()
            bias -= (channels_last @ norm.running_mean).flatten(1).sum(1)
            self.norms[index] = nn.Identity()
