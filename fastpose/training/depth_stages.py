"""The thesis's training strategies as stages: the CNN, the recurrent layers on its features, then both."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastpose import data
from fastpose.functional import heatmap_loss
from fastpose.models.cnn import Trunk
from fastpose.models.depth import DepthModel, DepthNetwork
from fastpose.models.heads import Estimate, masked_loss
from fastpose.training.examples import Examples, StoredFeatures, Windows
from fastpose.training.recipe import Recipe
from fastpose.training.stage import Stage

_EPOCHS, _LEAST_STEPS = 10, 2000
_STORED_PASSES = 16  # augmented copies of the data whose features are stored, at most
_USES_OF_A_FEATURE = 8
# The CNN's error is much the same throughout a take, so on fewer stored frames than this the recurrent layers learn
# each take's by heart: on 16,000 the full rate added 5% to the validation error, and a tenth of it nothing.
_FRAMES_FOR_FULL_RATE = 60_000
# Against the CNN stage's learning rate. Windows of one recording are alike, so joint steps are noisy.
_JOINT_RATE = 0.03
# Adam moves each of the dense layer's 7,680 weights at once; at the full rate most of its ReLUs die early.
_DENSE_RATE = 0.25
# The lifting trunk's. Its body takes Muon's steps, and priors are logarithms, nearly, so both go further.
_BODY_RATE, _PRIOR_RATE = 3.0, 15.0
_MAP_LOSS = 0.15  # for each of its two sets of heat maps


class _DepthStage(Stage):
    model: DepthNetwork
    recipe: Recipe

    def __init__(
        self, model: DepthNetwork, recipe: Recipe, examples: Examples, rate: float, steps: int, share: float
    ):
        super().__init__(model, recipe, steps, share)
        self.examples, self.rate = examples, rate

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        targets, mask = targets.to(self.device), mask.to(self.device)
        return masked_loss(self.model.head, outputs, targets, mask, self.recipe.loss) + self.penalty()

    def trunk_rates(self) -> list[tuple[nn.Module, float]]:
        trunk = self.model.trunk
        if isinstance(trunk, Trunk):
            return [(trunk.stages, self.rate), (trunk.dense, _DENSE_RATE * self.rate)]
        return [
            (trunk.body, _BODY_RATE * self.rate),
            (trunk.maps, self.rate),
            (trunk.spatial, _PRIOR_RATE * self.rate),
        ]

    def orthogonalises(self, module: nn.Module, weight: nn.Parameter) -> bool:
        return module is getattr(self.model.trunk, "body", None) and weight.ndim != 3 and weight.shape[1] > 1

    def validate(self) -> float | None:
        return self.examples.validate(self.model, self.recipe.window, self.device)


class _FrameByFrame(DepthModel):
    """A network's CNN without its recurrent layers."""

    def __init__(self, network: DepthNetwork):
        super().__init__()
        self.network = network

    def features(self, crops: Tensor) -> Tensor:
        return self.network.features(crops)

    def estimate(self, features: Tensor, state: Tensor | None = None) -> tuple[Estimate, Tensor | None]:
        return self.network.head(self.network.frame_output(features)), None


class CnnStage(_DepthStage):
    name = "cnn"

    def rates(self) -> list[tuple[nn.Module, float]]:
        return [*self.trunk_rates(), (self.model.frame_output, self.rate)]

    def epoch(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        steps = -(-len(self.examples.frames) // self.recipe.batch)
        return np.split(self.examples.shuffled_frames(rng, steps * self.recipe.batch), steps)

    def forward(self, step: np.ndarray) -> Tensor:
        batch = self.examples.cropped.batch(step, augmentation(self.recipe))
        crops, targets, mask = (tensor[:, 0].to(self.device) for tensor in batch[:3])
        trunk = self.model.trunk
        if isinstance(trunk, Trunk):
            return self.loss(self.model.frame_output(trunk(crops)), targets, mask)
        features, *maps = trunk.analyse(crops)
        heat = trunk.targets(targets, mask)
        map_loss = sum(heatmap_loss(logits, heat) for logits in maps)
        return self.loss(self.model.frame_output(features), targets, mask) + _MAP_LOSS * map_loss

    def validate(self) -> float | None:
        return self.examples.validate(_FrameByFrame(self.model), self.recipe.window, self.device)


class _WindowStage(_DepthStage):
    @property
    def rows(self) -> int:
        return self.recipe.window_batch

    def rates(self) -> list[tuple[nn.Module, float]]:
        assert self.model.temporal is not None
        return [(self.model.temporal, self.rate), (self.model.temporal_output, self.rate)]

    def clipped(self) -> list[nn.Parameter]:
        assert self.model.temporal is not None
        return list(self.model.temporal.parameters())

    def prepare(self, spent: Callable[[], float]) -> None:
        assert self.model.temporal is not None
        if self.recipe.persistent:
            self.carried = torch.zeros(self.model.temporal.state_shape(self.rows), device=self.device)

    def batches(self, lengths: Sequence[int], rng: np.random.Generator) -> Sequence[np.ndarray]:
        if self.recipe.persistent:
            return data.persistent_batches(lengths, self.recipe.window, self.rows, rng)
        return data.shuffled_batches(lengths, self.recipe.window, self.rows, rng, self.recipe.stride)

    def window_loss(self, batch: Windows) -> Tensor:
        rows, state = len(batch.lengths), None
        if self.carried is not None:
            state = torch.where(batch.first.to(self.device)[:, None], 0, self.carried[:, :, :rows])
        outputs, state = self.model.outputs(batch.features.to(self.device), state, batch.lengths)
        if self.carried is not None and state is not None:
            self.carried[:, :, :rows] = state.detach()
        return self.loss(outputs, batch.targets, batch.mask)


class RecurrentStage(_WindowStage):
    """The trunk is frozen, so its features are computed once and a frame costs a thirtieth as much."""

    name = "recurrent"
    stored: StoredFeatures

    def prepare(self, spent: Callable[[], float]) -> None:
        super().prepare(spent)
        recipe, frames = self.recipe, _STORED_PASSES * self.examples.split.training.frame_count
        if not recipe.minutes:
            frames = min(frames, self.steps * self.rows * recipe.window // _USES_OF_A_FEATURE)
        self.stored = self.examples.features(self.model, frames, augmentation(recipe), (recipe.seed,), spent)

    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = super().optimizer()
        if self.model.shortcut:
            for group in optimizer.param_groups:
                group["peak"] *= min(1, sum(self.stored.lengths) / _FRAMES_FOR_FULL_RATE) ** 2
        return optimizer

    def epoch(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        return self.batches(self.stored.lengths, rng)

    def forward(self, step: np.ndarray) -> Tensor:
        return self.window_loss(self.stored.batch(step))


class ScratchStage(_WindowStage):
    name = "scratch"

    @property
    def rows(self) -> int:
        return -(-self.recipe.window_batch // 2)

    def rates(self) -> list[tuple[nn.Module, float]]:
        shortcut = [(self.model.frame_output, self.rate)] if self.model.shortcut else []
        return [*self.trunk_rates(), *shortcut, *super().rates()]

    def epoch(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        return self.batches(self.examples.cropped.lengths, rng)

    def forward(self, step: np.ndarray) -> Tensor:
        batch = self.examples.cropped.batch(step, augmentation(self.recipe))
        live = torch.arange(batch.images.shape[1]) < batch.lengths[:, None]
        found = self.model.features(batch.images[live].to(self.device))
        features = found.new_zeros(*live.shape, found.shape[1]).index_put((live.to(self.device),), found)
        return self.window_loss(Windows(features, *batch[1:]))


class JointStage(ScratchStage):
    name = "joint"

    def train(self, mode: bool = True) -> "JointStage":
        """A few windows are a poor sample of the data, so the trunk keeps the statistics of its own stage."""
        super().train(mode)
        for module in self.model.trunk.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self


def augmentation(recipe: Recipe) -> data.Augmentation:
    return data.Augmentation(
        recipe.mirror, recipe.scale, recipe.shift, recipe.stretch, recipe.tilt, recipe.warp
    )


def stages(network: DepthNetwork, recipe: Recipe, examples: Examples) -> list[Stage]:
    """The stages of `recipe.strategy`, without those given no steps."""
    rate = recipe.learning_rate
    steps = recipe.steps or max(_LEAST_STEPS, _EPOCHS * len(examples.frames) // recipe.batch)

    def stage(
        kind: type[_DepthStage], rate: float, given: int | None, ratio: float, share: float
    ) -> _DepthStage:
        return kind(
            network, recipe, examples, rate, max(1, round(ratio * steps)) if given is None else given, share
        )

    cnn = stage(CnnStage, rate, recipe.cnn_steps, 1, 0.8)
    recurrent = stage(RecurrentStage, rate, recipe.recurrent_steps, 0.4, 0.08)
    joint = stage(JointStage, _JOINT_RATE * rate, recipe.joint_steps, 0.025, 0.12)
    scratch = stage(
        ScratchStage, rate, recipe.joint_steps, 2 * recipe.batch / (recipe.window * recipe.window_batch), 1
    )
    joint.continues = recurrent.steps > 0
    plans = {"joint": [cnn, recurrent, joint], "separate": [cnn, recurrent], "scratch": [scratch]}
    chosen = [cnn] if network.temporal is None else plans[recipe.strategy]
    if not any(stage.steps for stage in chosen if stage is not cnn or network.temporal is None):
        raise ValueError("no steps are left for this model to train in")
    return [stage for stage in chosen if stage.steps]
