"""What a network's outputs mean: one position per joint, or a mixture of Gaussians over it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A joint's typical distance from its mean, in metres: outputs of order 1 then cover the poses.
POSE_SCALE = 0.15
# Labels are no better than this, in metres, and it bounds the likelihood of a joint that never moves.
_LEAST_SIGMA = 0.003


class Estimate(NamedTuple):
    offsets: Tensor  # (..., J, 3) metres, in the crop's coordinates
    spread: Tensor | None  # (..., J) root mean square error that the model expects, in metres


class PointHead(nn.Module):
    """(..., `width`) outputs as offsets from the training set's mean pose."""

    mean_pose: Tensor

    def __init__(self, joints: int):
        super().__init__()
        self.width = 3 * joints
        self.register_buffer("mean_pose", torch.zeros(joints, 3))

    def coordinates(self, outputs: Tensor) -> Tensor:
        """A view (..., J, K, 3) of those outputs that place each joint's K components."""
        return outputs.unflatten(-1, (-1, 1, 3))

    def forward(self, outputs: Tensor) -> Estimate:
        return Estimate(self.mean_pose.add(outputs.unflatten(-1, (-1, 3)), alpha=POSE_SCALE), None)

    def losses(self, outputs: Tensor, targets: Tensor, kind: str) -> Tensor:
        """(..., J) loss of each joint."""
        errors = (self(outputs).offsets - targets) / POSE_SCALE
        if kind == "distance":
            return torch.linalg.vector_norm(errors, dim=-1)
        return {"l1": torch.abs, "l2": torch.square}[kind](errors).sum(-1)


class MixtureHead(PointHead):
    """Each joint as a mixture of isotropic Gaussians (Bishop 1994), trained by likelihood whatever the `kind`."""

    def __init__(self, joints: int, components: int):
        super().__init__(joints)
        self.components = components
        self.width = 5 * components * joints

    def coordinates(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (-1, self.components, 5))[..., :3]

    def mixture(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-weights (..., J, K), means (..., J, K, 3) and standard deviations (..., J, K)."""
        outputs = outputs.unflatten(-1, (-1, self.components, 5))
        sigmas = _LEAST_SIGMA + POSE_SCALE * nn.functional.softplus(outputs[..., 4])
        return (
            outputs[..., 3].log_softmax(-1),
            self.mean_pose[:, None] + POSE_SCALE * outputs[..., :3],
            sigmas,
        )

    def forward(self, outputs: Tensor) -> Estimate:
        log_weights, means, sigmas = self.mixture(outputs)
        weights = log_weights.exp()
        mean = (weights[..., None] * means).sum(-2)
        variances = 3 * sigmas.square() + (means - mean[..., None, :]).square().sum(-1)
        return Estimate(mean, (weights * variances).sum(-1).sqrt())

    def losses(self, outputs: Tensor, targets: Tensor, kind: str) -> Tensor:
        log_weights, means, sigmas = self.mixture(outputs)
        squares = (means - targets[..., None, :]).square().sum(-1)
        log_densities = -squares / (2 * sigmas.square()) - 3 * sigmas.log() - 1.5 * math.log(2 * math.pi)
        return -(log_weights + log_densities).logsumexp(-1)


def masked_loss(head: PointHead, outputs: Tensor, targets: Tensor, mask: Tensor, kind: str) -> Tensor:
    """The mean over the joints where `mask` holds, or 0. Other joints' targets may be anything, NaN included."""
    losses = head.losses(outputs.float(), torch.where(mask[..., None], targets, 0), kind)
    return (losses * mask).sum() / mask.sum().clamp(min=1)
