"""Everything that decides what a training run learns. The command line is built from it, so no torch here."""

from dataclasses import dataclass, field, fields
from typing import Any

from fastpose.evaluation.subjects import subject_names


def option(default: Any, help: str, **limits: Any) -> Any:
    """`limits` holds `choices`, or the `type` with the `least` and `most` that it may be."""
    return field(default=default, metadata={"help": help, **limits})


def count(default: int | None, help: str, least: int = 1, most: int = 10**9) -> Any:
    return option(default, help, type=int, least=least, most=most)


def amount(default: float | None, help: str, least: float = 0.0, most: float = 1.0) -> Any:
    return option(default, help, type=float, least=least, most=most)


@dataclass(frozen=True)
class BaseRecipe:
    """What the trainer reads, whatever the model."""

    minutes: float | None = amount(None, "time for the whole run; the schedule is fitted to it", 0.001, 1e6)
    weight_decay: float = 0.0
    clip: float = 1.0
    l1_penalty: float = amount(0.0, "factor on the sum of absolute weights in the loss")
    l2_penalty: float = amount(0.0, "factor on the sum of squared weights in the loss")
    seed: int = count(0, "seed of the weights, the order and the augmentation", 0, 2**32 - 1)

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, limits, flag = getattr(self, entry.name), entry.metadata, entry.name.replace("_", "-")
            if value is None and entry.default is None:
                continue
            if entry.name.endswith("subjects"):
                object.__setattr__(self, entry.name, subject_names(value))
            elif "choices" in limits and value not in limits["choices"]:
                raise ValueError(f"{flag} must be one of {', '.join(limits['choices'])}, got {value!r}")
            elif "type" in limits and not (
                isinstance(value, int | limits["type"]) and limits["least"] <= value <= limits["most"]
            ):
                kind = "whole number" if limits["type"] is int else "number"
                raise ValueError(
                    f"{flag} must be a {kind} from {limits['least']} to {limits['most']}, got {value!r}"
                )
        if self.minutes and any(value for name, value in vars(self).items() if name.endswith("steps")):
            raise ValueError("give minutes or steps, not both")


@dataclass(frozen=True)
class Recipe(BaseRecipe):
    """For the depth models."""

    test_subjects: tuple[str, ...] | None = option(
        None, "subjects to leave out (default: the data set's own split)"
    )
    validation_subjects: tuple[str, ...] | None = option(
        None,
        "training subjects that select the weights (default: a tenth of the subjects, or of the recordings)",
    )
    steps: int | None = count(
        None, "steps of CNN training, which the other stages follow (default: 10 epochs)"
    )
    cnn_steps: int | None = count(None, "steps of the CNN stage alone; 0 keeps the CNN of --init", 0)
    recurrent_steps: int | None = count(None, "steps of the recurrent layers on the frozen CNN", 0)
    joint_steps: int | None = count(None, "steps of the whole network", 0)
    strategy: str = option(
        "joint",
        "joint: from a pretrained CNN; separate: the CNN stays frozen; scratch: no pretraining",
        choices=("joint", "separate", "scratch"),
    )
    state: str | None = option(
        None,
        "whether state carries into the next window (default: it does, unless windows slide)",
        choices=("persistent", "fresh"),
    )
    window: int = count(20, "frames in a window", 2, 1000)
    stride: int | None = count(None, "frames between windows; less than --window slides them", 1, 1000)
    batch: int = count(32, "frames in a step of the CNN stage, per process", 1, 4096)
    window_batch: int = count(16, "windows in a recurrent step, and twice those in a joint step", 1, 1024)
    learning_rate: float = amount(1e-3, "peak rate of Adam; with --init it defaults to 0.0003", 1e-9)
    clip: float = amount(1.0, "largest norm of the recurrent layers' gradient", 1e-9, 1e9)
    loss: str = option(
        "distance", "Euclidean distance, its square, or absolute error", choices=("distance", "l2", "l1")
    )
    weight_decay: float = amount(0.05, "decoupled weight decay; 0.3 for the spatial-* models")
    mirror: float = amount(0.5, "chance of a mirror image")
    scale: float = amount(0.1, "largest relative change of size", most=0.5)
    stretch: float = amount(0.08, "largest relative change of width and of height, each alone", most=0.5)
    tilt: float = amount(0.2, "largest slope added to the depth, as if the person had turned", most=0.5)
    shift: float = amount(0.05, "largest shift in metres", most=0.5)
    warp: float = amount(
        0.0, "strength of smooth distortions of the body; 1 for the spatial-* models", most=2
    )
    mixtures: int = count(
        0, "Gaussians per joint in a mixture-density head, which gives uncertainties", 0, 32
    )
    as_published: bool = option(
        False, "the thesis's network to the letter: dropout, no normalisation, no shortcut"
    )
    single_view: bool = option(
        False, "a spatial-* model then skips the mirror image at inference, for less time and more error"
    )
    trees: int = count(5, "trees in the forest", 1, 100)
    tree_frames: int = count(10000, "frames that each tree learns from", 1, 200000)
    precision: str = option("float32", "bfloat16 is mixed precision", choices=("float32", "bfloat16"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride and self.stride > self.window:
            raise ValueError(f"a stride of {self.stride} would skip frames between windows of {self.window}")
        if self.state == "persistent" and self.slides:
            raise ValueError(
                "sliding windows overlap, so state cannot persist between them: use --state fresh"
            )

    @property
    def slides(self) -> bool:
        return self.stride is not None and self.stride < self.window

    @property
    def persistent(self) -> bool:
        return self.state != "fresh" and not self.slides
