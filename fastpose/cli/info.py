"""`fastpose info`: what is installed, and which kernels would run."""

import argparse
import platform
from importlib import metadata

import fastpose

OPTIONAL_LIBRARIES = ("triton", "cupy-cuda13x", "cupy-cuda12x")


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    import torch

    from fastpose.evaluation.summaries import two_columns
    from fastpose.runtime import cpu

    rows = {
        "fastpose": fastpose.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        **{name: _version(name) for name in OPTIONAL_LIBRARIES},
        "cpu kernels": cpu.refusal() or ", ".join(cpu.instruction_sets()),
        "cpu threads": str(torch.get_num_threads()),
    }
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    for device in devices[1:]:
        card = torch.cuda.get_device_properties(device)
        rows[device] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    if len(devices) == 1:
        rows["cuda"] = "no device"
    for device in devices:
        for layer, shape in (
            (fastpose.nn.LSTM(1024, 128, 3, bidirectional=True), (20, 1, 1024)),
            (fastpose.nn.SpatialModel(14, (128, 128)), (1, 14, 60, 90)),
            (fastpose.nn.ConvReluPool(1, 64, 9), (1, 1, 120, 60)),
        ):
            explanation = fastpose.explain(layer.to(device), torch.zeros(shape, device=device))
            rows[f"{type(layer).__name__} on {device}"] = explanation
    print(two_columns(rows.items()))


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
