"""Poses frame by frame from colour cameras."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastpose.data.images.crop import View
from fastpose.inference.poses import Poses
from fastpose.inference.step import Named, Step, computing_in
from fastpose.inference.stream import Stream
from fastpose.models.tompson import PoseNetwork

if TYPE_CHECKING:
    from fastpose.inference.images.estimator import ImageEstimator


def input_shapes(network: PoseNetwork) -> dict[str, tuple[int, ...]]:
    architecture = network.architecture
    return {"crops": (3, *architecture.shape), **({"torso": (2,)} if architecture.torso else {})}


class ImageStep(Step):
    """Each frame stands alone, so there is no memory."""

    timed = False

    def __init__(self, network: PoseNetwork, dtype: torch.dtype = torch.float32):
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, inputs: Named, memory: Named) -> tuple[Named, Named]:
        with computing_in(self.dtype, inputs["crops"].device):
            points, scores = self.network.locate(inputs["crops"], inputs.get("torso"))
        return {"points": points, "scores": scores}, {}


class _Pictures:
    """A frame with its box and torso to a crop, and the crop's points to that frame's pixels."""

    def __init__(self, estimator: "ImageEstimator"):
        self.estimator, self.names = estimator, estimator.names
        self.shapes: Mapping[str, tuple[int, ...]] = input_shapes(estimator.model)

    def cut(self, frame: tuple[Any, Any, Any], out: Mapping[str, np.ndarray]) -> View:
        picture, box, torso = frame
        if torso is not None and "torso" not in out:
            raise ValueError(
                f"{self.estimator.run.folder}: was not trained with --torso, so it has no use for one"
            )
        if torso is not None and np.shape(torso) != (2,):
            raise ValueError(f"torso must be x, y, got the shape {np.shape(torso)}")
        crop, view = self.estimator.cut(picture, box)
        out["crops"][:] = crop.numpy()
        if "torso" in out:
            out["torso"][:] = np.nan if torso is None else view.to_crop(np.asarray(torso, np.float64))
        return view

    def poses(self, outputs: Mapping[str, np.ndarray], place: View) -> Poses:
        joints = place.to_picture(outputs["points"]).astype(np.float32)
        return Poses(joints, self.names, outputs["scores"].copy(), axes="right down")

    def nobody(self, *leading: int) -> Poses:
        shape = *leading, len(self.names)
        joints, scores = np.full((*shape, 2), np.nan, np.float32), np.zeros(shape, np.float32)
        return Poses(joints, self.names, scores, axes="right down")


class ImageStream(Stream):
    def __init__(self, estimator: "ImageEstimator", cameras: int):
        step = ImageStep(estimator.model, estimator.dtype)
        super().__init__(step, [_Pictures(estimator)] * cameras, estimator.device)

    def step(self, frame: Any, box: ArrayLike | None = None, torso: ArrayLike | None = None) -> Poses:
        """One (H, W, 3) uint8 RGB frame to (J, 2) pixels; or one frame per camera, of any sizes, to (cameras, J, 2).

        `box` and `torso` are as in `predict`. For several frames each is a list, in which None stands for none.
        """
        frames, single = self._per_camera(frame)
        boxes, torsos = (
            [hint] if single else self._each(name, hint) for name, hint in (("box", box), ("torso", torso))
        )
        hinted = zip(frames, boxes, torsos, strict=True)
        return self._step_cameras([None if entry[0] is None else entry for entry in hinted], single)

    def _each(self, name: str, hint: Any) -> Sequence[Any]:
        if hint is None:
            return [None] * self.cameras
        if len(hint) != self.cameras or any(entry is not None and not np.ndim(entry) for entry in hint):
            raise ValueError(
                f"{name} must be a list with one for each of the {self.cameras} cameras, got {hint!r}"
            )
        return hint
