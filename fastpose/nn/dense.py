"""A fully connected layer for wide inputs."""

from torch import Tensor, nn

from fastpose.nn.frozen import Freezable
from fastpose.ops.dense import function
from fastpose.ops.dense.cpu import FEW_ROWS


class Linear(Freezable, nn.Linear):
    """torch's Linear, on a faster CPU product where the layer is large.

    Once frozen, it reads only the weights of a single frame's non-zero inputs, as suits a layer after a ReLU.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return function.linear(input, weight, self.bias, self._kept_for(weight))

    def _explain(self, input: Tensor) -> str:
        if reason := function.refusal(input, self.weight, self.bias):
            return f"torch: linear, because {reason}"
        few = self._kept is not None and input.numel() <= FEW_ROWS * self.in_features
        return "native: sum over the non-zero inputs" if few else "native: packed matrix product"
