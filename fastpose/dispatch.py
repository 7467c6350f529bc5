"""`train`, `load` and `evaluate` for any model. Each hands over to the code for depth video or for images."""

from os import PathLike
from typing import Any

import torch

from fastpose.inference.run import holds_image_model
from fastpose.models.names import IMAGE_MODELS, MODELS
from fastpose.runtime.devices import choose_device, choose_precision

Folder = str | PathLike[str]


def _refuse(kind: str, **settings: object) -> None:
    if given := [name.replace("_", "-") for name, value in settings.items() if value is not None]:
        raise ValueError(f"{given[0]} does not apply to a model of {kind}")


def train(
    data: Any, model: str, out: Folder, *, region: Any = None, background: Any = None, **options: Any
) -> Any:
    """Train `model` on `data` into the new folder `out`, and give the run.

    With `resume=True`, a run already in `out` goes on under the options that it began with. `init` names a run whose
    weights to start from. `device`, `progress` and `checkpoint_seconds` are as on the command line; the other
    `options` are the fields of `Recipe`, or for an image model those of `ImageRecipe`.
    """
    if model not in (*MODELS, *IMAGE_MODELS):
        raise ValueError(f"model must be one of {', '.join((*MODELS, *IMAGE_MODELS))}, got {model!r}")
    if model in IMAGE_MODELS:
        from fastpose.training.images.train import train_images

        _refuse("images", region=region, background=background)
        return train_images(data, model, out, **options)
    from fastpose.training.train import train as train_depth

    return train_depth(data, model, out, region=region, background=background, **options)


def load(
    run: Folder,
    device: torch.device | str | None = None,
    *,
    camera: Any = None,
    region: Any = None,
    background: Any = None,
    precision: str | torch.dtype | None = None,
) -> Any:
    """An `Estimator` for the run in the folder `run`, or for an image model an `ImageEstimator`.

    `precision` is "float32", the default, or "bfloat16". The rest is for depth: `camera` defaults to the one trained
    on, and `region` (a box and a depth range) and `background` (frames of the empty scene) remove the room.
    """
    from fastpose.inference import estimator

    if not holds_image_model(run):
        return estimator.load(
            run, device, camera=camera, region=region, background=background, precision=precision
        )
    from fastpose.inference.images.estimator import ImageEstimator
    from fastpose.inference.images.run import ImageRun

    _refuse("images", camera=camera, region=region, background=background)
    return ImageEstimator(ImageRun.read(run), choose_device(device), choose_precision(precision))


def evaluate(
    run: Folder,
    data: Any,
    test_subjects: Any = None,
    *,
    region: Any = None,
    background: Any = None,
    boxes: str | None = None,
    device: torch.device | str | None = None,
    precision: str | None = None,
) -> Any:
    """The run's `Scores` or `ImageScores` on the part of `data` that was held out, or on all of a new data set.

    `test_subjects`, `region` and `background` are for depth. `boxes`, "labels" or "image", is for images.
    """
    if holds_image_model(run):
        from fastpose.evaluation.images.scores import evaluate_images

        _refuse("images", test_subjects=test_subjects, region=region, background=background)
        return evaluate_images(load(run, device, precision=precision), data, boxes)
    from fastpose.evaluation.scores import evaluate as evaluate_depth

    _refuse("depth", boxes=boxes)
    return evaluate_depth(
        run, data, test_subjects, region=region, background=background, device=device, precision=precision
    )
