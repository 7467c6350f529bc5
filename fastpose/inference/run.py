"""A run: the folder that training writes and everything else reads."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

import fastpose
from fastpose.data import Camera, Crop, DataError, Footage, Region, Skeleton
from fastpose.data.errors import reading
from fastpose.models.depth import Architecture, DepthModel, DepthNetwork
from fastpose.models.forest import Forest
from fastpose.models.names import IMAGE_MODELS
from fastpose.runtime.atomic import atomic

FORMAT = "fastpose-run"
VERSION = 2  # Version 1 lacks only fields whose defaults say what it did.
DESCRIPTION, WEIGHTS, BACKGROUND = "run.json", "weights.safetensors", "background.npy"


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    with atomic(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors leaves a file that only its owner can read
        packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(packed, draft, {"format_version": str(VERSION), **(metadata or {})})
        draft.chmod(mode)


def _description(folder: Path) -> tuple[dict[str, Any], bool]:
    """The run's JSON, and whether it is of an image model."""
    file = folder / DESCRIPTION
    if not file.is_file():
        raise DataError(
            f"{folder}: " + (f"not a run: no {DESCRIPTION} in it" if folder.exists() else "no such run")
        )
    with reading(file, "a fastpose run"):
        description = json.loads(file.read_bytes())
        if description.get("format") != FORMAT:
            raise DataError(f"{file}: not a fastpose run")
        if description["version"] > VERSION:
            raise DataError(
                f"{file}: run format {description['version']} is newer than this fastpose reads ({VERSION})"
            )
        return description, description["model"]["name"] in IMAGE_MODELS


def holds_image_model(path: str | PathLike[str]) -> bool:
    return _description(Path(path))[1]


class _WithoutNormalDraws(TorchFunctionMode):
    """On the meta device `normal_` does nothing either, but takes a second to import torch's compiler."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.normal_, torch.nn.init.normal_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


class StoredRun:
    """The format that the runs of all models share."""

    takes_images: ClassVar[bool] = False

    folder: Path
    architecture: Any
    skeleton: Skeleton
    training: dict[str, Any]

    def write(self) -> None:
        raise NotImplementedError

    def _write(self, sections: dict[str, Any]) -> None:
        description = {
            "format": FORMAT,
            "version": VERSION,
            "written_by": f"fastpose {fastpose.__version__}",
            "model": asdict(self.architecture),
            "skeleton": self.skeleton.to_dict(),
            **sections,
            "training": self.training,
        }
        with atomic(self.folder / DESCRIPTION) as draft:
            draft.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def _from_description(cls, folder: Path, description: dict[str, Any]) -> Self:
        raise NotImplementedError

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        folder = Path(path)
        description, images = _description(folder)
        if images != cls.takes_images:
            theirs, wanted = ("images", "depth") if images else ("depth", "images")
            raise DataError(
                f"{folder}: its model, {description['model']['name']}, takes {theirs}, not {wanted}"
            )
        with reading(folder / DESCRIPTION, "a fastpose run"):
            return cls._from_description(folder, description)

    def weights(self) -> dict[str, Tensor]:
        file = self.folder / WEIGHTS
        if not file.exists() and not self.training.get("finished"):
            raise DataError(f"{self.folder}: training has saved no weights yet: continue it with --resume")
        with reading(file, "a safetensors file"):
            return load_file(file)


@dataclass(eq=False)
class Run(StoredRun):
    """Of a depth model.

    `window` is the length of the training windows. `training` records the recipe and the data's split.
    """

    folder: Path
    architecture: Architecture
    skeleton: Skeleton
    camera: Camera
    crop: Crop
    region: Region | None
    background: np.ndarray | None
    fps: float
    window: int
    training: dict[str, Any]

    def write(self) -> None:
        if self.background is not None:
            with atomic(self.folder / BACKGROUND) as draft:
                np.save(draft, self.background)
        preprocessing = {
            "crop": self.crop.to_dict(),
            "region": self.region and self.region.to_dict(),
            "background": self.background is not None,
            "fps": self.fps,
            "window": self.window,
        }
        self._write({"camera": self.camera.to_dict(), "preprocessing": preprocessing})

    @classmethod
    def _from_description(cls, folder: Path, description: dict[str, Any]) -> Self:
        preprocessing, background = description["preprocessing"], None
        if preprocessing["background"]:
            with reading(folder / BACKGROUND, "a NumPy array"):
                background = np.load(folder / BACKGROUND, allow_pickle=False)
        return cls(
            folder,
            Architecture(**description["model"]),
            Skeleton.from_dict(description["skeleton"]),
            Camera.from_dict(description["camera"]),
            Crop.from_dict(preprocessing["crop"]),
            preprocessing["region"] and Region.parse(preprocessing["region"]),
            background,
            float(preprocessing["fps"]),
            int(preprocessing["window"]),
            dict(description["training"]),
        )

    def confirms(self, footage: Footage) -> bool:
        """Whether all that the footage says of its camera and room is true of this run's, which may say more."""
        return (
            footage.camera in (None, self.camera)
            and footage.region in (None, self.region)
            and (footage.background is None or np.array_equal(footage.background, self.background))  # type: ignore[arg-type]
        )

    def model(self) -> DepthModel:
        """The selected weights, in evaluation mode on the CPU."""
        weights = self.weights()
        with reading(self.folder / WEIGHTS, f"the weights of this run's {self.architecture.name}"):
            if self.architecture.name == "forest":
                return Forest(weights, self.crop).eval()
            # Nothing is drawn or initialised on the meta device, so the caller's random numbers stay as they are.
            with torch.device("meta"), _WithoutNormalDraws():
                network = DepthNetwork(self.architecture)
            network.load_state_dict({name: tensor.clone() for name, tensor in weights.items()}, assign=True)
        return network.eval()
