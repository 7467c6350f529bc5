"""Muon (Jordan et al. 2024) for convolutions, with AdamW for all other parameters, as one optimiser.

torch's own Muon takes only matrices, and no other parameters beside them.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC = 3.4445, -4.7750, 2.0315  # the published Newton-Schulz coefficients
_ITERATIONS = 5


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values all moved near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(torch.optim.AdamW):
    """Groups marked `orthogonal` take Muon's step, scaled to the size of AdamW's. Its products run in `dtype`."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype):
        super().__init__(groups, betas=(0.9, 0.99), fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("orthogonal") else ():
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                update = orthogonalised(ahead.flatten(1).to(self.dtype))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)
                weight.grad = None  # so that AdamW passes over it
        super().step()
