"""Everything that decides what an image model learns. The command line is built from it, so no torch here."""

from dataclasses import dataclass
from typing import Any

from fastpose.training.recipe import BaseRecipe, amount, count, option

# What the options left at None become. A backbone changes a few of them, and the paper's preset others.
_USUAL: dict[str, Any] = {
    "size": "narrow",
    "loss": "softmax",
    "optimizer": "muon",
    "sigma": 1.0,
    "rotation": 30.0,
    "colour": 1.0,
    "occlusion": 0.5,
    "weight_decay": 0.1,
}
_PAPER: dict[str, Any] = {
    "size": "paper",
    "loss": "mse",
    "optimizer": "nesterov",
    "sigma": 1.5,
    "rotation": 0.0,
    "colour": 0.0,
    "occlusion": 0.0,
    "weight_decay": 0.0,
}
_RATES = {"muon": 5e-3, "adam": 2e-3, "nesterov": 0.02}
_SHAPES = {"narrow": (128, 128), "paper": (240, 360)}
_COARSEST_STRIDE = 8


def _preset(name: str, help: str) -> str:
    return f"{help} (default: {_USUAL[name]}; paper preset: {_PAPER[name]})"


@dataclass(frozen=True)
class ImageRecipe(BaseRecipe):
    preset: str = option(
        "default", "paper: Tompson's network, loss, optimiser and augmentation", choices=("default", "paper")
    )
    steps: int | None = count(
        None, "steps of the detector, which the other stages follow (default: 150 epochs)"
    )
    detector_steps: int | None = count(
        None, "steps of the detector's stage alone; 0 keeps the detector of --init", 0
    )
    spatial_steps: int | None = count(None, "steps of the spatial model on stored heat maps", 0)
    joint_steps: int | None = count(None, "steps of the whole network", 0)
    size: str = option(None, _preset("size", "the two-bank detector's"), choices=tuple(_SHAPES))
    backbone: str | None = option(
        None, "a pretrained timm or transformers model to use in its place: a hub name or a folder"
    )
    height: int = count(None, "of the crop, in pixels (default: 128; 240 at the paper's size)", 32, 1024)
    width: int = count(None, "of the crop (default: its height; 360 at the paper's size)", 32, 1024)
    boxes: str | None = option(
        None,
        "crop around the labels, or take whole images (default: COCO's boxes, else images)",
        choices=("labels", "image"),
    )
    torso: bool = option(
        False, "give the spatial model a map of the torso, from the labels, as an extra source"
    )
    validation: float = amount(0.05, "part of the training pictures that selects the weights", most=0.5)
    batch: int = count(16, "people in a step, per process", 2, 4096)
    loss: str = option(None, _preset("loss", "on the heat maps"), choices=("softmax", "mse"))
    sigma: float = amount(None, _preset("sigma", "width of the targets in heat-map pixels"), 0.3, 10)
    optimizer: str = option(None, _preset("optimizer", "of the detector"), choices=tuple(_RATES))
    learning_rate: float = amount(
        None, f"peak rate (default: {', '.join(f'{r} for {n}' for n, r in _RATES.items())})", 1e-9
    )
    backbone_rate: float | None = amount(
        None, "the backbone's part of that rate (default: 0.2; 0.02 if it has no batch norm)", 1e-9
    )
    weight_decay: float = amount(None, _preset("weight_decay", "decoupled weight decay"))
    clip: float = amount(1.0, "largest norm of the gradient under nesterov", 1e-9, 1e9)
    mirror: float = amount(0.5, "chance of a mirror image")
    scale: float = amount(0.22, "largest relative change of size", most=0.5)
    rotation: float = amount(None, _preset("rotation", "largest usual turn in degrees"), most=180)
    colour: float = amount(None, _preset("colour", "strength of colour changes"))
    occlusion: float = amount(None, _preset("occlusion", "chance that part of a crop is covered"))
    precision: str = option(
        "auto", "auto is bfloat16 where the device has it", choices=("auto", "float32", "bfloat16")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone and self.size == "paper":
            raise ValueError("give size or backbone, not both: a backbone takes the two banks' place")
        self._fill({"size": "narrow"} if self.backbone else {})
        self._fill(_PAPER if self.preset == "paper" else _USUAL)
        height, width = _SHAPES[self.size]
        self._fill({"height": height, "width": self.height or width, "learning_rate": _RATES[self.optimizer]})
        if self.height % _COARSEST_STRIDE or self.width % _COARSEST_STRIDE:
            raise ValueError(
                f"height and width must be multiples of {_COARSEST_STRIDE}, got {self.height} and {self.width}"
            )
        if self.backbone is not None:
            object.__setattr__(self, "backbone", str(self.backbone))

    def _fill(self, defaults: dict[str, Any]) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
