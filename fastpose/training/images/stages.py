"""Tompson's three stages: the detector, the spatial model on its stored heat maps, then both."""

import math
import tempfile
from collections.abc import Callable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastpose.evaluation.images.pck import curve, relative_errors
from fastpose.functional import heatmap_loss, spatial_softmax
from fastpose.inference.images.run import BEFORE_JOINT
from fastpose.inference.run import write_tensors
from fastpose.models.backbone import BackboneDetector
from fastpose.models.detector import blur_matrix
from fastpose.models.tompson import PoseNetwork
from fastpose.training.images.examples import ImageExamples, Step, shuffled_steps
from fastpose.training.images.moved_maps import flipped_and_scaled, moved, straightening
from fastpose.training.images.recipe import ImageRecipe
from fastpose.training.muon import Muon
from fastpose.training.stage import Stage

_EPOCHS, _LEAST_STEPS = 150, 1000
_STORED_PASSES, _MOST_STORED = 6, 20000
_HISTOGRAM_PEOPLE = 2000
_STORING_TIME = 0.4  # the most of the spatial stage's time that goes into storing heat maps
# Against the detector's learning rate. Priors are logarithms, nearly, so they take far longer steps.
_PRIOR_RATES = {"muon": 20.0, "adam": 40.0, "nesterov": 100.0}
_PRIOR_BLUR = 1.5  # heat-map pixels
_NORMED_TRUNK_RATE, _OTHER_TRUNK_RATE = 0.2, 0.02  # transformers forget their pretraining at the higher one
_JOINT_PRIOR_RATE = 0.2
# Beside the spatial model's in the joint stage; it keeps the detector's maps meaningful.
_DETECTOR_LOSS = 0.08
_TORSO_HIDDEN = 0.3  # so that one run serves pictures with and without a known torso


class _Balance(NamedTuple):
    """Of the three stages: their steps against the first one's, and their shares of a time budget."""

    steps: tuple[float, float, float]
    shares: tuple[float, float, float]
    joint_rate: float


def _balance(recipe: ImageRecipe) -> _Balance:
    """A backbone sees the whole person already, so its joint stage is a short, gentle adjustment."""
    if recipe.backbone:
        return _Balance((1, 0.15, 0.25), (0.72, 0.06, 0.22), 0.2)
    return _Balance((1, 0.2, 2), (0.28, 0.05, 0.67), 0.8)


class _ImageStage(Stage):
    model: PoseNetwork
    recipe: ImageRecipe

    def __init__(
        self,
        model: PoseNetwork,
        recipe: ImageRecipe,
        examples: ImageExamples,
        folder: Path,
        steps: int,
        share: float,
    ):
        super().__init__(model, recipe, steps, share)
        self.examples, self.folder = examples, folder

    def detector_rates(self, rate: float) -> list[tuple[nn.Module, float]]:
        detector = self.model.detector
        if isinstance(detector, BackboneDetector):
            normed = any(isinstance(module, nn.BatchNorm2d) for module in detector.trunk.modules())
            part = self.recipe.backbone_rate or (_NORMED_TRUNK_RATE if normed else _OTHER_TRUNK_RATE)
            return [(detector.neck, rate), (detector.trunk, part * rate)]
        return [(detector, rate)]

    def prior_rate(self, rate: float) -> tuple[nn.Module, float]:
        assert self.model.spatial is not None
        return self.model.spatial, _PRIOR_RATES[self.recipe.optimizer] * rate

    def orthogonalises(self, module: nn.Module, weight: nn.Parameter) -> bool:
        # Muon is for hidden layers, and on a wide pretrained trunk it would cost as much as the step.
        hidden = weight.shape[1] > 3 and len(weight) != self.model.architecture.joints
        return (
            hidden
            and module is not getattr(self.model.detector, "trunk", None)
            and self.recipe.optimizer == "muon"
        )

    def optimizer(self) -> torch.optim.Optimizer:
        if self.recipe.optimizer == "nesterov":
            return torch.optim.SGD(self.groups(), momentum=0.9, nesterov=True)
        return Muon(self.groups(), self.dtype)

    def clipped(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if self.recipe.optimizer == "nesterov"]

    def prepare(self, spent: Callable[[], float]) -> None:
        kind = self.device.type
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        learning = [weight for weight in self.model.detector.parameters() if weight.requires_grad]
        if learning and self.model.architecture.backbone:
            # Some backbones hold parameters that they never use, which several processes would wait for.
            maps = self.model.detector(torch.zeros(1, 3, *self.examples.shape, device=self.device))
            for weight, gradient in zip(
                learning, torch.autograd.grad(maps.sum(), learning, allow_unused=True), strict=True
            ):
                weight.requires_grad_(gradient is not None)

    def epoch(self, rng: np.random.Generator) -> Sequence[Step]:
        return shuffled_steps(len(self.examples.training), self.recipe.batch, rng)

    def map_loss(self, maps: Tensor, targets: Tensor) -> Tensor:
        loss = heatmap_loss(maps, targets, kind=self.recipe.loss)
        # Per unit of the target's mass rather than per pixel, so that one learning rate suits every size of map.
        return loss if self.recipe.loss == "softmax" else loss * maps[0, 0].numel() / self._mass

    @property
    def _mass(self) -> float:
        return 2 * math.pi * self.recipe.sigma**2

    def spatial_loss(self, heat: Tensor, points: Tensor) -> Tensor:
        targets = self.model.targets(points[:, :-1])
        hidden = torch.rand(len(points), 1, device=self.device) < _TORSO_HIDDEN
        energies = self.model.refine(heat, points[:, -1].masked_fill(hidden, math.nan))
        # The paper's raw energies leave float32's range, so its loss sees them at the targets' scale.
        return self.map_loss(
            energies if self.recipe.loss == "softmax" else self._mass * spatial_softmax(energies), targets
        )

    def locate(self, crops: Tensor) -> Tensor:
        return self.model.locate(crops)[0]

    def validate(self) -> float | None:
        """The area above the PCK curve: one threshold alone is too noisy on a small split."""
        if (checks := self.examples.checks) is None:
            return None
        with self.autocast():
            found = torch.cat(
                [self.locate(crops.to(self.device)) for crops in checks.crops.split(self.recipe.batch)]
            )
        errors = relative_errors(
            found.cpu().numpy(), checks.points[:, :-1].numpy(), self.examples.training.skeleton
        )
        return None if np.isnan(errors).all() else 100 - float(np.mean(curve(errors)[1:]))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


class DetectorStage(_ImageStage):
    name = "detector"

    def rates(self) -> list[tuple[nn.Module, float]]:
        return self.detector_rates(self.recipe.learning_rate)

    def forward(self, step: Step) -> Tensor:
        crops, points, _ = (tensor.to(self.device) for tensor in self.examples.batch(step))
        return self.map_loss(self.model.detector(crops), self.model.targets(points[:, :-1])) + self.penalty()

    def locate(self, crops: Tensor) -> Tensor:
        return self.model.detector_peaks(self.model.detect(crops))[0]


class _PriorStage(_ImageStage):
    def prepare(self, spent: Callable[[], float]) -> None:
        super().prepare(spent)
        if not self.model.has_priors:
            rng = np.random.default_rng(self.recipe.seed)
            people = rng.permutation(len(self.examples.training))[:_HISTOGRAM_PEOPLE]
            points = self.examples.upright_points(np.tile(people, _STORED_PASSES), rng)
            self.model.init_priors(points if self.recipe.torso else points[:, :-1])

    @torch.no_grad()
    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Blurs the step of each prior between two joints, or it would learn the training poses pixel by pixel."""
        if self.recipe.optimizer == "nesterov":
            return super().update(optimizer)
        assert self.model.spatial is not None
        weight = self.model.spatial.weight
        before = weight.clone()
        super().update(optimizer)
        down, across = (blur_matrix(size, _PRIOR_BLUR, weight) for size in weight.shape[2:])
        blurred = down @ (weight - before) @ across.T
        before.diagonal().copy_(weight.diagonal())
        blurred.diagonal().zero_()
        torch.add(before, blurred, out=weight)


class SpatialStage(_PriorStage):
    """The detector is frozen, so its maps are computed once.

    They come from augmented pictures: on the plain ones it makes too few mistakes to learn from.
    """

    name = "spatial"

    def rates(self) -> list[tuple[nn.Module, float]]:
        return [self.prior_rate(self.recipe.learning_rate)]

    def prepare(self, spent: Callable[[], float]) -> None:
        super().prepare(spent)
        architecture, batch, stored = self.model.architecture, self.recipe.batch, 0
        wanted = min(_STORED_PASSES * len(self.examples.training), _MOST_STORED)
        wanted = wanted if self.recipe.minutes else min(wanted, self.steps * batch)
        row = [
            ("maps", np.float16, (architecture.joints, *architecture.map_shape)),
            ("points", np.float32, (architecture.joints + 1, 2)),
        ]
        rng = np.random.default_rng(self.recipe.seed)
        with tempfile.TemporaryFile(dir=self.folder) as file, torch.no_grad():
            for step in chain.from_iterable(_ImageStage.epoch(self, rng) for _ in count()):
                crops, points, _ = self.examples.batch(step, upright=True)
                rows = np.empty(batch, row)
                rows["maps"] = self.model.detector(crops.to(self.device)).float().cpu().numpy()
                rows["points"] = points.numpy()
                file.write(rows.tobytes())
                if (stored := stored + batch) >= wanted or spent() > _STORING_TIME:
                    break
            file.flush()
            self.stored = np.memmap(file, row, "r")

    def epoch(self, rng: np.random.Generator) -> Sequence[Step]:
        return shuffled_steps(len(self.stored), self.recipe.batch, rng)

    def forward(self, step: Step) -> Tensor:
        rows, rng = self.stored[step.people], np.random.default_rng(step.seed)
        maps, points = (torch.from_numpy(rows[name].copy()).to(self.device) for name in ("maps", "points"))
        mirrored = rng.random(len(rows)) < self.examples.augmentation.mirror
        scales = np.exp(self.recipe.scale / 2 * rng.uniform(-1, 1, len(rows)))
        changes = self.examples.mirror, torch.from_numpy(mirrored), torch.from_numpy(scales)
        return self.spatial_loss(*flipped_and_scaled(self.model.heat(maps), points, *changes))


class JointStage(_PriorStage):
    name = "joint"

    def rates(self) -> list[tuple[nn.Module, float]]:
        rate = self.recipe.learning_rate
        return [
            *self.detector_rates(_balance(self.recipe).joint_rate * rate),
            self.prior_rate(_JOINT_PRIOR_RATE * rate),
        ]

    def prepare(self, spent: Callable[[], float]) -> None:
        super().prepare(spent)
        if not (self.folder / BEFORE_JOINT).exists():  # a resumed stage has moved on from them
            write_tensors(self.folder / BEFORE_JOINT, self.model.state_dict())

    def forward(self, step: Step) -> Tensor:
        crops, points, turns = (tensor.to(self.device) for tensor in self.examples.batch(step))
        detected, targets = self.model.detector(crops), self.model.targets(points[:, :-1])
        loss = self.spatial_loss(*moved(self.model.heat(detected), points, straightening(turns)))
        return loss + _DETECTOR_LOSS * self.map_loss(detected, targets) + self.penalty()


def stages(network: PoseNetwork, recipe: ImageRecipe, examples: ImageExamples, folder: Path) -> list[Stage]:
    """Without those given no steps."""
    steps = recipe.steps or max(_LEAST_STEPS, _EPOCHS * len(examples.training) // recipe.batch)
    kinds, counts = (
        (DetectorStage, SpatialStage, JointStage),
        (recipe.detector_steps, recipe.spatial_steps, recipe.joint_steps),
    )
    balance = _balance(recipe)
    plan = list(zip(kinds, counts, balance.steps, balance.shares, strict=True))
    chosen = [
        kind(network, recipe, examples, folder, math.ceil(ratio * steps) if given is None else given, share)
        for kind, given, ratio, share in plan[: 3 if network.spatial else 1]
        if given != 0
    ]
    if not chosen or (network.spatial and chosen[-1].name == "detector"):
        raise ValueError(
            f"no steps are left for the {'spatial model' if network.spatial else 'detector'} to train in"
        )
    return [*chosen]
