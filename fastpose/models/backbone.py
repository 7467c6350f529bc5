"""A pretrained image model, from timm or transformers, as the part detector's trunk."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastpose.models.detector import STRIDE, Residual, convolution
from fastpose.runtime.extras import require

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_WIDTH = 64
_LEVELS = 4


def _read_config(source: str, name: str) -> dict[str, Any]:
    file = (
        Path(source, name)
        if Path(source).is_dir()
        else require("huggingface_hub", "backbone").hf_hub_download(source, name)
    )
    return json.loads(Path(file).read_bytes())


def _timm_trunk(description: Mapping[str, Any], pretrained: bool) -> nn.Module:
    source, shape = description["source"], tuple(description["shape"])
    name = (
        f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}"
        if pretrained
        else description["architecture"]
    )
    options = {**description["options"], **({"img_size": shape} if description["fixed_size"] else {})}
    # A run's description must not lead timm to other files or to the network.
    if {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"} & set(options) or ":" in description[
        "architecture"
    ]:
        raise ValueError("its description refers to other files")
    return require("timm", "backbone").create_model(
        name, pretrained=pretrained, features_only=True, **options
    )


def _transformers_trunk(description: Mapping[str, Any], pretrained: bool) -> nn.Module:
    """Only the library's own classes are built, so no code comes with a model."""
    library = require("transformers", "backbone")
    # An "implementation" may name a kernel on the hub, which would be fetched and run.
    options = {name: value for name, value in description["options"].items() if "implementation" not in name}
    config = library.CONFIG_MAPPING[description["architecture"]].from_dict(options)
    if type(config) not in library.MODEL_FOR_BACKBONE_MAPPING or "timm" in config.model_type:
        raise ValueError(f"transformers has no backbone of the type {config.model_type}")
    config.out_features = config.stage_names[1:][-_LEVELS:]
    kind = library.MODEL_FOR_BACKBONE_MAPPING[type(config)]
    if not pretrained:
        return kind(config)
    trunk, report = kind.from_pretrained(
        description["source"], config=config, dtype=torch.float32, output_loading_info=True
    )
    # The library fills gaps with random numbers. A few are expected: some backbones add a norm to each level.
    if len(report["missing_keys"]) > 2 * _LEVELS:
        raise ValueError(f"its weights lack {min(report['missing_keys'])} and others")
    return trunk


def describe_backbone(source: str, shape: tuple[int, int]) -> dict[str, Any]:
    """All that rebuilds the model named `source` on the hub, or in that folder, without either. It suits JSON."""
    try:
        config = _read_config(source, "config.json")
        if "architecture" in config:
            inputs = config.get("pretrained_cfg", config)
            library, architecture, options = "timm", config["architecture"], config.get("model_args", {})
        else:
            library, architecture, options = "transformers", config["model_type"], config
            inputs = {}
            with suppress(
                FileNotFoundError, require("huggingface_hub.errors", "backbone").EntryNotFoundError
            ):
                settings = _read_config(source, "preprocessor_config.json")
                inputs = {key.removeprefix("image_"): value for key, value in settings.items()}
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(_complaint(source, error)) from error
    return {
        "source": source,
        "library": library,
        "architecture": architecture,
        "options": options,
        "shape": list(shape),
        "fixed_size": bool(inputs.get("fixed_input_size")),
        **{name: list(inputs.get(name) or default) for name, default in _IMAGENET.items()},
    }


def _complaint(source: str, error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    return f"{source}: not a timm or transformers backbone, on the hub or in a folder ({cause})"


class Neck(nn.Module):
    """Merges levels of features, with these `channels` from fine to coarse, into heat-map logits."""

    def __init__(self, channels: list[int], joints: int):
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, _WIDTH, 1, bias=False), nn.BatchNorm2d(_WIDTH))
            for count in channels
        )
        self.merges = nn.ModuleList(Residual(*convolution(_WIDTH, _WIDTH)) for _ in channels[1:])
        self.head = nn.Sequential(convolution(_WIDTH, _WIDTH), nn.Conv2d(_WIDTH, joints, 1))

    def forward(self, levels: list[Tensor], size: list[int]) -> Tensor:
        *finer, merged = (project(level) for project, level in zip(self.lateral, levels, strict=True))
        for level, merge in zip(reversed(finer), self.merges, strict=True):
            merged = level + F.interpolate(merge(merged), level.shape[2:], mode="bilinear")
        return self.head(
            merged if list(merged.shape[2:]) == size else F.interpolate(merged, size, mode="bilinear")
        )


class BackboneDetector(nn.Module):
    """A trunk and a neck, called like `TwoBanks`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, description: Mapping[str, Any], joints: int, pretrained: bool):
        super().__init__()
        for name, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(name, torch.tensor(description[key], dtype=torch.float32)[:, None, None])
        transformers = description["library"] == "transformers"
        self.patch = description["options"].get("patch_size", 1) if transformers else 1
        try:
            self.trunk = (_transformers_trunk if transformers else _timm_trunk)(
                description, pretrained
            ).eval()
            with torch.no_grad():
                channels = [
                    level.shape[1] for level in self._levels(torch.zeros(1, 3, *description["shape"]))
                ]
        except ImportError:
            raise
        except Exception as error:
            raise ValueError(_complaint(description["source"], error)) from error
        self.neck = Neck(channels, joints)

    def _levels(self, images: Tensor) -> list[Tensor]:
        """Channels first, from fine to coarse."""
        images = (images - self.mean) / self.deviation
        if any(
            side % self.patch for side in images.shape[2:]
        ):  # or the last rows and columns would go unseen
            images = F.interpolate(
                images, [-(-side // self.patch) * self.patch for side in images.shape[2:]], mode="bilinear"
            )
        found = self.trunk(images.contiguous(memory_format=torch.channels_last))
        levels = list(getattr(found, "feature_maps", found))[-_LEVELS:]
        return (
            [level.movedim(3, 1) for level in levels]
            if getattr(self.trunk, "output_fmt", "") == "NHWC"
            else levels
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.neck(self._levels(images), [side // STRIDE for side in images.shape[2:]])
