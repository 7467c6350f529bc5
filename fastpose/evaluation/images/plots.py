"""Charts of an image model's accuracy, and pictures of its priors and heat maps."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastpose.data import Skeleton, contact_sheet, draw_skeleton
from fastpose.data.images.people import ImageSet
from fastpose.evaluation.images.scores import ImageScores, patches
from fastpose.evaluation.plots import bar_chart, chart, figure_type, save_chart
from fastpose.functional import spatial_softmax
from fastpose.inference.images.estimator import ImageEstimator
from fastpose.models.tompson import PoseNetwork
from fastpose.runtime.atomic import atomic

_PEOPLE, _JOINTS, _TILE = 6, 6, 160
_MOST_PRIORS = 20  # joints; beyond that they are too small to see


def write_plots(scores: ImageScores, estimator: ImageEstimator, data: ImageSet, folder: Path) -> None:
    """pck.png, per-joint.png and heatmaps.png; with a spatial model, priors.png."""
    title = f"{scores.model}: PCK@0.2 {scores.pck:.1f}%"
    axes = chart(4, title)
    for name, stage in scores.stages.items():
        axes.plot(scores.thresholds, stage.curve, label=f"{name}: {stage.pck:.1f}")
    axes.set(
        xlabel=f"threshold, as a part of the {scores.reference}",
        ylabel="joints within it, %",
        xlim=(0, 0.5),
        ylim=(0, 100),
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_chart(axes, folder / "pck.png")

    known = {name: value for name, value in scores.per_joint.items() if value is not None}
    axes = bar_chart(known, title)
    axes.set(xlabel="PCK@0.2, %", xlim=(0, 100))
    save_chart(axes, folder / "per-joint.png")

    if estimator.model.spatial is not None:
        _write_priors(estimator.model.spatial.priors().cpu(), estimator.names, folder / "priors.png")
    some = replace(data, people=data.people[:: max(1, len(data) // _PEOPLE)][:_PEOPLE])
    crops = torch.stack([patch.crop() for patch in patches(some, scores.boxes, estimator.shape)])
    with atomic(folder / "heatmaps.png") as draft:
        _heat_sheet(estimator.model, crops.to(estimator.device), data.skeleton).save(draft)


def _write_priors(priors: Tensor, names: tuple[str, ...], path: Path) -> None:
    """A row per joint and a column per source, each showing its middle, where nearly all the weight is."""
    height, width = priors.shape[2:]
    shown = priors[
        :_MOST_PRIORS, :_MOST_PRIORS, height // 8 : height - height // 8, width // 8 : width - width // 8
    ]
    tiles = torch.nn.functional.pad(
        (shown / shown.amax((2, 3), keepdim=True)).sqrt(), (1, 1, 1, 1), value=np.nan
    )
    rows, columns = tiles.shape[:2]
    axes = figure_type()(figsize=(10, 10), layout="constrained").subplots()
    mosaic = tiles.transpose(1, 2).flatten(2).flatten(0, 1).numpy()
    axes.imshow(mosaic, cmap="magma", extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), interpolation="nearest")
    axes.plot(*np.mgrid[:columns, :rows].reshape(2, -1), "c+", markersize=3, markeredgewidth=0.6)
    axes.set_xticks(range(columns), [*names, "torso"][:columns], rotation=60, ha="right", parse_math=False)
    axes.set_yticks(range(rows), names[:rows], parse_math=False)
    axes.set_title("Where each row's joint lies when the column's is at the cross (square root of the prior)")
    save_chart(axes, path)


def _tile(pixels: Tensor) -> Image.Image:
    picture = Image.fromarray((255 * pixels.clamp(0, 1)).byte().permute(1, 2, 0).cpu().numpy())
    return picture.resize((round(picture.width * _TILE / picture.height), _TILE))


@torch.inference_mode()
def _heat_sheet(model: PoseNetwork, crops: Tensor, skeleton: Skeleton) -> Image.Image:
    """For each person a row from the detector and one from the spatial model, of the least certain joints."""
    detected = model.detect(crops)
    points, scores = model.detector_peaks(detected)
    rows = {"detector": (model.heat(detected), points)}
    if model.spatial is not None:
        energies = model.refine(model.heat(detected))
        rows["spatial model"] = spatial_softmax(energies), model.peaks(energies)[0]
    tiles, captions, glow = [], [], crops.new_tensor([1.0, 0.75, 0.1])[:, None, None]
    for at, crop in enumerate(crops):
        joints = scores[at].argsort()[:_JOINTS].tolist()
        for name, (heat, found) in rows.items():
            tiles.append(draw_skeleton(_tile(crop), found[at].cpu().numpy(), skeleton, _TILE / crop.shape[1]))
            maps = torch.nn.functional.interpolate(heat[at, None, joints], crop.shape[1:], mode="bilinear")[0]
            tiles += [
                _tile(0.4 * crop.mean(0) + glow * (one / one.max().clamp(min=1e-12)).sqrt()) for one in maps
            ]
            captions += [name, *(skeleton.names[joint] for joint in joints)]
    return contact_sheet(tiles, 1 + len(joints), captions)
