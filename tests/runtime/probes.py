from pathlib import Path

import torch

from fastpose.runtime.nvrtc import Variant

HEADER = str(Path(__file__).with_name("probes.h"))


def probe(function, dtype=torch.float32, threads=64, **launch):
    return Variant(HEADER, function, (("T", dtype),), threads, **launch)


def reverse(dtype=torch.float32, synchronised=True):
    return Variant(HEADER, "reverse", (("T", dtype), ("synchronised", synchronised)), 64, 64 * dtype.itemsize)
