"""From a data set and a model's name to a finished run."""

import sys
import time
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastpose import data as datasets
from fastpose.data import Crop, DataSet
from fastpose.data.opening import BackgroundLike, as_data_set
from fastpose.data.room import RegionLike
from fastpose.inference.run import DESCRIPTION, WEIGHTS, Run, write_tensors
from fastpose.models.cnn import CROP_SHAPE
from fastpose.models.depth import Architecture, DepthNetwork
from fastpose.models.names import SPATIAL_RECURRENCES
from fastpose.runtime.extras import require
from fastpose.training import depth_stages, lifecycle
from fastpose.training.checkpoint import CHECKPOINT
from fastpose.training.examples import Examples
from fastpose.training.forest import grow_forest
from fastpose.training.recipe import Recipe
from fastpose.training.split import Split
from fastpose.training.trainer import Trainer, launch, seed_torch

_FINE_TUNING_RATE = 3e-4
# These models learn a few bodies by heart within minutes.
_LIFTING_OPTIONS: dict[str, Any] = {"warp": 1.0, "weight_decay": 0.3}


def train(
    data: str | PathLike[str] | DataSet | Examples,
    model: str,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    init: str | PathLike[str] | None = None,
    region: RegionLike | None = None,
    background: BackgroundLike | None = None,
    device: torch.device | str | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    started: float | None = None,
    **options: Any,
) -> Run:
    """Train `model` on `data` into the new folder `out`. `options` are the fields of `Recipe`.

    With `resume`, a run already in `out` goes on under the options that it began with. `init` names a run whose
    weights to start from. `started` is the `time.monotonic()` from which `minutes` count; by default, now.
    """
    started = time.monotonic() if started is None else started
    folder = Path(out)
    earlier = Run.read(folder) if resume and (folder / DESCRIPTION).exists() else None
    if earlier:
        recipe = lifecycle.resumed_recipe(Recipe, earlier, model, options)
        if earlier.training["finished"]:
            return earlier
        init = None if (folder / CHECKPOINT).exists() else init or earlier.training["init"]
        if not isinstance(data, DataSet | Examples):
            region = earlier.training["room_option"]["region"] if region is None else region
            if background is None and earlier.training["room_option"]["background"]:
                background = earlier.background
    parent = None if init is None else Run.read(init)
    if not earlier:
        usual = _LIFTING_OPTIONS if model in SPATIAL_RECURRENCES else {}
        recipe = Recipe(**{**usual, **(_inherited(parent) if parent else {}), **options})
    _check_plan(model, recipe, parent, resumed=bool(earlier))

    if isinstance(data, Examples):
        examples = data
    else:
        data = as_data_set(data, region, background)
        known = earlier or parent
        if known and set(known.skeleton.names) <= set(data.skeleton.names):
            data = data.with_skeleton(known.skeleton)
        split = Split.of(data, recipe)
        examples = Examples(split, _crop(split, known), folder)
    fabric = launch(device, recipe.precision)
    if model == "forest" and fabric.world_size > 1:
        raise ValueError("the forest grows in one process, on all its threads: run it without torchrun")
    run = _describe(folder, model, recipe, examples, parent)
    given_region = None if region is None else datasets.Region.parse(region).to_dict()
    run.training["room_option"] = {"region": given_region, "background": background is not None}
    run.training["processes"] = fabric.world_size
    if earlier:
        lifecycle.check_same_setting(earlier, run)
        if run.region != earlier.region or not np.array_equal(run.background, earlier.background):  # type: ignore[arg-type]
            raise ValueError(f"{folder}: began with another region or background; leave them out to resume")
        run = earlier
    with torch.random.fork_rng([], device_type="cpu"):
        network = None if model == "forest" else _network(run, recipe, parent)
        with lifecycle.claimed(folder, fabric, resumed=bool(earlier)):
            counts = examples.decode()
            if progress and fabric.is_global_zero:
                print(
                    f"{folder}: {model}, {counts[0]} training and {counts[1]} validation frames",
                    file=sys.stderr,
                )
            stages = depth_stages.stages(network, recipe, examples) if network else []
            if network and not (parent and parent.skeleton.names == run.skeleton.names):
                examples.start(network)
            lifecycle.begin(run, fabric, resumed=bool(earlier))
            if network:
                position = Trainer(fabric, folder, recipe, started, checkpoint_seconds, progress).fit(
                    network, stages
                )
                history, seconds = position.history, position.seconds
            else:
                forest = grow_forest(examples, recipe, started, progress)
                write_tensors(folder / WEIGHTS, forest.state_dict())
                error = examples.validate(forest, recipe.window, torch.device("cpu"))
                history = [{"stage": "forest", "steps": len(forest.roots), "validation": error}]
                seconds = time.monotonic() - started
            lifecycle.finish(run, fabric, history, seconds)
    return run


def _inherited(parent: Run) -> dict[str, Any]:
    model = parent.architecture
    return {
        "learning_rate": _FINE_TUNING_RATE,
        "as_published": model.as_published,
        "mixtures": model.mixtures,
    }


def _check_plan(model: str, recipe: Recipe, parent: Run | None, resumed: bool) -> None:
    architecture = Architecture(model, 1, recipe.mixtures, recipe.as_published)
    if model == "forest":
        require("sklearn", "forest")
    if parent and "forest" in (model, parent.architecture.name):
        raise ValueError("--init takes the weights of one network into another; a forest has none")
    if parent and parent.architecture.as_published != recipe.as_published:
        raise ValueError(f"{parent.folder}: was not trained --as-published, so its CNN is another network")
    if parent and parent.architecture.lifts != architecture.lifts:
        raise ValueError(f"{parent.folder}: {parent.architecture.name} shares no layers with {model}")
    if recipe.cnn_steps == 0 and recipe.strategy != "scratch" and not (parent or resumed):
        raise ValueError("--cnn-steps 0 needs a pretrained CNN: give --init")


def _crop(split: Split, known: Run | None) -> Crop:
    """Weights fit the crop that they were trained on, but what counts as a room depends on the new data."""
    fitted = Crop(CROP_SHAPE).fit(split.training)
    return fitted if known is None else Crop.from_dict(known.crop.to_dict() | {"max_area": fitted.max_area})


def _describe(folder: Path, model: str, recipe: Recipe, examples: Examples, parent: Run | None) -> Run:
    training = examples.split.training
    room = training.recordings[0].room
    record = lifecycle.record(training.root, recipe, examples.split.to_dict(), parent)
    knows_mirror = recipe.mirror > 0 and training.skeleton.symmetric
    flip = model in SPATIAL_RECURRENCES and knows_mirror and not recipe.single_view
    architecture = Architecture(model, len(training.skeleton), recipe.mixtures, recipe.as_published, flip)
    # One recording's room would cut people out of the others', so only a room that all share is kept.
    shared = all(r.room.region == room.region and r.room.background is room.background for r in training)
    region, background = (room.region, room.background) if shared else (None, None)
    return Run(
        folder,
        architecture,
        training.skeleton,
        training.camera,
        examples.crop,
        region,
        background,
        training.fps,
        recipe.window,
        record,
    )


def _network(run: Run, recipe: Recipe, parent: Run | None) -> DepthNetwork:
    """A fresh network, with whichever parts of `parent` mean the same in it."""
    seed_torch(torch.device("cpu"), recipe.seed)
    network = DepthNetwork(run.architecture)
    if parent:
        same_joints = parent.skeleton.names == run.skeleton.names
        same_features = same_joints or not run.architecture.lifts
        same_outputs = same_joints and parent.architecture.mixtures == recipe.mixtures
        same_layers = same_features and parent.architecture.name == run.architecture.name
        kept = {
            "trunk.body.": True,
            "trunk.": same_features,
            "head.": same_joints,
            "frame_output.": same_outputs,
            "temporal.": same_layers,
            "temporal_output.": same_layers and same_outputs,
        }
        parts, weights = tuple(part for part in kept if kept[part]), parent.model().state_dict()
        network.load_state_dict(
            {name: weights[name] for name in weights if name.startswith(parts)}, strict=False
        )
    return network
