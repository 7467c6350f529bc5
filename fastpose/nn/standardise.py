"""The normalisation between the thesis CNN's stages."""

import torch
from torch import Tensor, nn

from fastpose.ops.standardise import function


class Standardise(nn.BatchNorm2d):
    """`BatchNorm2d(channels, affine=False)`, which on a CPU trains on our kernel, with channels-last results.

    Torch's takes fresh memory for every result, whose page faults cost a quarter of a training step.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and function.applies(input, self.num_features)):
            return super().forward(input)
        out, (mean, variance) = function.Standardise.apply(input, self.eps)
        count = input.numel() // self.num_features
        with torch.no_grad():
            self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
            self.running_var.lerp_((variance * (count / (count - 1))).to(self.running_var), self.momentum)
            self.num_batches_tracked += 1
        return out
