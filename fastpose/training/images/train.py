"""From labelled pictures and an image model's name to a finished run."""

import time
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastpose.data import DataError
from fastpose.data.images.people import ImageSet
from fastpose.data.images.readers import open_image_set
from fastpose.inference.images.run import ImageRun
from fastpose.inference.run import DESCRIPTION
from fastpose.models.backbone import describe_backbone
from fastpose.models.tompson import ImageArchitecture, PoseNetwork
from fastpose.runtime import cpu
from fastpose.runtime.devices import choose_device
from fastpose.training import lifecycle
from fastpose.training.checkpoint import CHECKPOINT
from fastpose.training.images.examples import ImageExamples
from fastpose.training.images.recipe import ImageRecipe
from fastpose.training.images.stages import stages
from fastpose.training.trainer import Trainer, launch, seed_torch

_DETECTOR_OPTIONS = ("size", "backbone", "loss", "optimizer", "sigma", "height", "width")
_FINE_TUNING = 0.3  # of the learning rate


def train_images(
    data: str | PathLike[str] | ImageSet,
    model: str,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    init: str | PathLike[str] | None = None,
    device: torch.device | str | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    started: float | None = None,
    **options: Any,
) -> ImageRun:
    """As `fastpose.train` describes. `options` are the fields of `ImageRecipe`."""
    started, folder = time.monotonic() if started is None else started, Path(out)
    earlier = ImageRun.read(folder) if resume and (folder / DESCRIPTION).exists() else None
    continued = bool(earlier) and (folder / CHECKPOINT).exists()
    if earlier:
        recipe = lifecycle.resumed_recipe(ImageRecipe, earlier, model, options)
        if earlier.training["finished"]:
            return earlier
        init = None if continued else init or earlier.training["init"]
    parent = None if init is None else ImageRun.read(init)
    if not earlier:
        recipe = _inherited_recipe(parent, options) if parent else ImageRecipe(**options)
        if recipe.detector_steps == 0 and not parent:
            raise ValueError("--detector-steps 0 needs a trained detector: give --init")
    data = data if isinstance(data, ImageSet) else open_image_set(data)
    known = earlier or parent
    if known and set(known.skeleton.names) <= set(data.skeleton.names):
        data = data.with_skeleton(known.skeleton)
    examples = ImageExamples(data, recipe)
    fabric = launch(device, _precision(recipe.precision, choose_device(device)))
    record = lifecycle.record(data.root, recipe, examples.split(), parent) | {"processes": fabric.world_size}
    architecture = earlier.architecture if earlier else _architecture(model, recipe, examples, parent)
    run = ImageRun(folder, architecture, data.skeleton, examples.box_source, record)
    if earlier:
        lifecycle.check_same_setting(earlier, run)
        run = earlier
    with torch.random.fork_rng([], device_type="cpu"):
        seed_torch(torch.device("cpu"), recipe.seed)
        network = PoseNetwork(run.architecture, run.skeleton.mirror, pretrained=not (parent or continued))
        if parent:
            _inherit(network, parent, parent.skeleton.names == run.skeleton.names)
        plan = stages(network, recipe, examples, folder)
        with lifecycle.claimed(folder, fabric, resumed=bool(earlier)):
            lifecycle.begin(run, fabric, resumed=bool(earlier))
            position = Trainer(fabric, folder, recipe, started, checkpoint_seconds, progress).fit(
                network, plan
            )
            lifecycle.finish(run, fabric, position.history, position.seconds)
    return run


def _precision(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and not cpu.refusal() and cpu.kernels().has_bfloat16_products()
    return "bfloat16" if native else "float32"


def _inherited_recipe(parent: ImageRun, options: dict[str, Any]) -> ImageRecipe:
    theirs = parent.training["recipe"]
    recipe = ImageRecipe(**{name: theirs[name] for name in _DETECTOR_OPTIONS} | options)
    for name in ("size", "backbone", "loss"):
        if asdict(recipe)[name] != theirs[name]:
            raise ValueError(
                f"{parent.folder}: was trained with {name} {theirs[name]}, so its detector is another network"
            )
    # Priors that start from their histograms need their full rate.
    fresh = "learning_rate" in options or recipe.detector_steps == 0
    return recipe if fresh else replace(recipe, learning_rate=_FINE_TUNING * recipe.learning_rate)


def _architecture(
    model: str, recipe: ImageRecipe, examples: ImageExamples, parent: ImageRun | None
) -> ImageArchitecture:
    if recipe.torso and model != "tompson":
        raise ValueError("--torso is a source of the spatial model, so it needs --model tompson")
    if recipe.torso and np.isnan(examples.training.torsos).all():
        raise DataError(f"{examples.training.root}: --torso needs both shoulders and both hips labelled")
    backbone = None
    if recipe.backbone:
        backbone = (
            parent.architecture.backbone if parent else describe_backbone(recipe.backbone, examples.shape)
        )
        if backbone and backbone["fixed_size"] and tuple(backbone["shape"]) != examples.shape:
            raise ValueError(f"{recipe.backbone} fits one size of crop, so it keeps that of --init")
    joints, flip = len(examples.training.skeleton), examples.augmentation.mirror > 0
    return ImageArchitecture(
        model, joints, recipe.size, examples.shape, recipe.loss, recipe.sigma, recipe.torso, flip, backbone
    )


def _inherit(network: PoseNetwork, parent: ImageRun, same_joints: bool) -> None:
    """Takes the parent's detector, without its last layer for other joints, and its priors if they fit."""
    weights, own = parent.model().state_dict(), network.state_dict()
    detector = [name for name in own if name.startswith("detector.")]
    kept = detector if same_joints else detector[:-2]
    if (
        same_joints
        and "spatial.weight" in own.keys() & weights.keys()
        and own["spatial.weight"].shape == weights["spatial.weight"].shape
    ):
        kept = list(own)
    network.load_state_dict({name: weights[name] for name in kept}, strict=False)
