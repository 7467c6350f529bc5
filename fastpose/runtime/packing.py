"""Keeps what kernels derive from a frozen layer's weight."""

from typing import Any

import torch
from torch import Tensor

Packed = dict[object, Any]


class PackedWeight:
    """Starts afresh when the weight is replaced or changed in place, and in copies and pickles."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor | None, int, Packed] = None, 0, {}

    def of(self, weight: Tensor) -> Packed | None:
        # A compiler cannot follow the cache, and an inference tensor does not count its changes.
        if torch.compiler.is_compiling() or weight.is_inference():
            return None
        source, version, packed = self._kept
        if source is not weight or version != weight._version:
            packed = {}
            self._kept = weight, weight._version, packed
        return packed

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PackedWeight, ()
