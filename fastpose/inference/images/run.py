"""The run of an image model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import load_file

from fastpose.data import Skeleton
from fastpose.data.errors import reading
from fastpose.inference.run import WEIGHTS, StoredRun
from fastpose.models.tompson import ImageArchitecture, PoseNetwork

BEFORE_JOINT = "before-joint.safetensors"  # the detector and the spatial model as their own stages left them


@dataclass(eq=False)
class ImageRun(StoredRun):
    """`boxes` is "labels" or "image": what the training crops were cut around."""

    takes_images: ClassVar[bool] = True

    folder: Path
    architecture: ImageArchitecture
    skeleton: Skeleton
    boxes: str
    training: dict[str, Any]

    def write(self) -> None:
        self._write({"preprocessing": {"boxes": self.boxes}})

    @classmethod
    def _from_description(cls, folder: Path, description: dict[str, Any]) -> Self:
        architecture, skeleton = (
            ImageArchitecture(**description["model"]),
            Skeleton.from_dict(description["skeleton"]),
        )
        return cls(
            folder,
            architecture,
            skeleton,
            description["preprocessing"]["boxes"],
            dict(description["training"]),
        )

    def model(self, file: str = WEIGHTS) -> PoseNetwork:
        """In evaluation mode on the CPU."""
        weights = self.weights() if file == WEIGHTS else None
        with torch.random.fork_rng([], device_type="cpu"):
            network = PoseNetwork(self.architecture, self.skeleton.mirror)
        with reading(self.folder / file, f"the weights of this run's {self.architecture.name}"):
            network.load_state_dict(weights or load_file(self.folder / file))
        return network.eval()
