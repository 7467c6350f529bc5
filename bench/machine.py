"""The hardware, the versions and the arithmetic limit, with nothing that names the host or its user."""

import os
import platform
from importlib import metadata
from time import perf_counter
from typing import Any

import torch

import fastpose
from fastpose.runtime import cpu

_LIBRARIES = ("onnxruntime", "openvino", "triton", "cupy-cuda13x", "cupy-cuda12x")


def describe(processor: str) -> dict[str, Any]:
    versions = {
        "fastpose": fastpose.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    versions |= {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    hardware = {
        "processor": processor,
        "system": f"{platform.system()} {platform.machine()}",
        "logical cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "CPU kernels": "not built" if cpu.refusal() else cpu.instruction_set(),
        "torch's CPU kernels": torch.backends.cpu.get_cpu_capability().lower(),
    }
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA"):
        hardware["oneDNN held to"] = limit.lower()
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        hardware[f"cuda:{index}"] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB"
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return {"hardware": hardware, "versions": versions}


def fma_limit() -> float:
    """Float32 operations per second of a loop of nothing but multiply-adds, on torch's threads: the best of three."""

    def rate() -> float:
        start = perf_counter()
        return cpu.kernels().fma_loop(1_000_000, torch.get_num_threads()) / (perf_counter() - start)

    return max(rate() for _ in range(3))
