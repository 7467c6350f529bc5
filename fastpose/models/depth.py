"""Depth crops to 3D joints: a trunk for single frames, alone or under recurrent layers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastpose.models.cnn import Trunk
from fastpose.models.heads import Estimate, MixtureHead, PointHead
from fastpose.models.lifting import LiftingTrunk
from fastpose.models.names import MODELS, RECURRENCES, SPATIAL_RECURRENCES
from fastpose.models.temporal import DROPOUT, Temporal

MAX_MIXTURES = 32


@dataclass(frozen=True)
class Architecture:
    """`mixtures` is the number of Gaussians per joint, or 0 for plain positions.

    `as_published` gives the thesis's network to the letter. Otherwise the trunk trains with batch normalisation
    in place of dropout, and the recurrent layers add a correction to the CNN's own answer rather than replace it.
    """

    name: str
    joints: int
    mixtures: int = 0
    as_published: bool = False
    flip: bool = False  # inference averages each recording's poses with its mirror image's

    def __post_init__(self) -> None:
        if self.name not in MODELS:
            raise ValueError(f"there is no model {self.name!r}; there are {', '.join(MODELS)}")
        if not 0 <= self.mixtures <= MAX_MIXTURES:
            raise ValueError(f"mixtures must be from 0 to {MAX_MIXTURES}, got {self.mixtures}")
        if self.mixtures and self.name == "forest":
            raise ValueError("mixtures need a network: the forest has no mixture-density head")
        if self.as_published and self.lifts:
            raise ValueError(f"as-published is for the thesis's models, and {self.name} is not one of them")

    @property
    def lifts(self) -> bool:
        return self.name in SPATIAL_RECURRENCES


class DepthModel(nn.Module):
    """What inference needs of a depth model: work on single frames, then work across time."""

    bidirectional = False

    def features(self, crops: Tensor) -> Tensor:
        """(N, rows, columns) to (N, F), each frame alone."""
        raise NotImplementedError

    def estimate(self, features: Tensor, state: Tensor | None = None) -> tuple[Estimate, Tensor | None]:
        """(B, T, F) to poses, and the state that the next T steps start from."""
        raise NotImplementedError

    def fold(self) -> None:
        """Simplify for inference. The model's `state_dict` no longer fits a run afterwards."""


class DepthNetwork(DepthModel):
    def __init__(self, architecture: Architecture):
        super().__init__()
        joints, published = architecture.joints, architecture.as_published
        self.trunk: Trunk | LiftingTrunk = (
            LiftingTrunk(joints)
            if architecture.lifts
            else Trunk(dropout=DROPOUT if published else 0.0, standardise=not published)
        )
        self.head = MixtureHead(joints, architecture.mixtures) if architecture.mixtures else PointHead(joints)
        self.frame_output = _output_layer(self.trunk.width, self.head.width)
        # Start by passing on the pose that the trunk has lifted. On the meta device this would import torch's compiler.
        if architecture.lifts and not self.frame_output.weight.is_meta:
            lifted = self.frame_output.weight.detach().T[: 3 * joints]
            self.head.coordinates(lifted).add_(torch.eye(3 * joints).view(-1, joints, 1, 3))
        self.temporal, self.shortcut = None, not published
        if recurrence := (RECURRENCES | SPATIAL_RECURRENCES).get(architecture.name):
            self.temporal = Temporal(self.trunk.width, recurrence)
            self.temporal_output = _output_layer(self.temporal.width, self.head.width)
            self.bidirectional = recurrence.bidirectional

    def features(self, crops: Tensor) -> Tensor:
        return self.trunk(crops)

    def outputs(
        self, features: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.temporal is None:
            return self.frame_output(features), None
        hidden, state = self.temporal(features, state, lengths)
        outputs = self.temporal_output(hidden)
        return outputs + self.frame_output(features) if self.shortcut else outputs, state

    def estimate(self, features: Tensor, state: Tensor | None = None) -> tuple[Estimate, Tensor | None]:
        outputs, state = self.outputs(features, state)
        return self.head(outputs.float()), state

    def fold(self) -> None:
        self.trunk.fold()
        if self.temporal is not None:
            self.temporal.fold()


def _output_layer(inputs: int, outputs: int) -> nn.Linear:
    """Starts close to zero, so at the mean pose; not at zero, where a mixture's components would never part."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.zeros_(layer.bias)
    return layer
