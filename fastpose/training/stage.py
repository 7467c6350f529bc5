"""What the trainer needs to know of one stage of training, whatever the model and the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpose.nn import SpatialModel
from fastpose.training.muon import Muon
from fastpose.training.recipe import BaseRecipe

_WARM_UP = 0.05


class Stage(nn.Module):
    """Trains some of `model`'s parameters. A subclass gives `rates`, `epoch`, `forward` and `validate`.

    The stage lasts `steps`, or under a time budget its `share` of it. The next stage starts from its best weights.
    If that one `continues` it, scoring the same model, it keeps them unless it finds better.
    """

    name: str
    continues = False
    carried: Tensor | None = None  # this process's state between steps, of a fixed shape; checkpoints keep it

    def __init__(self, model: nn.Module, recipe: BaseRecipe, steps: int, share: float):
        super().__init__()
        self.model, self.recipe, self.steps, self.share = model, recipe, steps, share

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def rates(self) -> list[tuple[nn.Module, float]]:
        """The modules that learn, each with its peak learning rate. All others are frozen."""
        raise NotImplementedError

    def clipped(self) -> list[nn.Parameter]:
        return []

    def prepare(self, spent: Callable[[], float]) -> None:
        """Work before the first step, such as storing features. `spent()` is the part of the time budget gone."""

    def epoch(self, rng: np.random.Generator) -> Sequence[Any]:
        """One description per step, cheap to make and a pure function of `rng`: resuming skips the ones done."""
        raise NotImplementedError

    def forward(self, step: Any) -> Tensor:
        """Load the batch that `step` describes, and give its loss."""
        raise NotImplementedError

    def validate(self) -> float | None:
        """The error on the validation split, lower being better, or None without one."""
        raise NotImplementedError

    def schedule(self, progress: float) -> float:
        """The learning rate as a part of its peak. Falling to zero does the work of weight averaging."""
        return min(0.02 + progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP), 1)

    def orthogonalises(self, module: nn.Module, weight: nn.Parameter) -> bool:
        """Whether this matrix or filter of one of the `rates` takes Muon's steps rather than Adam's."""
        return False

    def groups(self) -> list[dict[str, Any]]:
        groups = []
        for module, rate in self.rates():
            kinds: dict[tuple[bool, bool], list[nn.Parameter]] = {}
            for weight in module.parameters():
                decays = weight.ndim > 1 and not isinstance(
                    module, SpatialModel
                )  # decay would flatten priors
                kinds.setdefault((decays, decays and self.orthogonalises(module, weight)), []).append(weight)
            for (decays, orthogonal), weights in kinds.items():
                settings = {"lr": rate, "peak": rate, "weight_decay": self.recipe.weight_decay * decays}
                # The gradients of a prior's faint entries are far below Adam's usual epsilon.
                settings["eps"] = 1e-12 if isinstance(module, SpatialModel) else 1e-8
                groups.append({"params": weights, "orthogonal": orthogonal, **settings})
        return groups

    def optimizer(self) -> torch.optim.Optimizer:
        return Muon(self.groups(), torch.float32)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    def penalty(self) -> Tensor | float:
        l1, l2 = self.recipe.l1_penalty, self.recipe.l2_penalty
        if not (l1 or l2):
            return 0.0
        weights = [weight for weight in self.parameters() if weight.requires_grad and weight.ndim > 1]
        return sum(l1 * weight.abs().sum() + l2 * weight.square().sum() for weight in weights)
