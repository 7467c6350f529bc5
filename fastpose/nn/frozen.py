"""Lets a frozen layer keep what its kernels derive from the weights."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastpose.nn.replay import Replays


class Kept(dict[object, Any]):
    """Packed weights or spectra. Copies and pickles start empty."""

    source: Tensor | None = None
    version = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kept, ()


class Freezable(nn.Module):
    """`fastpose.freeze` calls `_freeze` on its copy of the layer."""

    _kept: Kept | None = None
    _replays: Replays | None = None

    def _freeze(self) -> None:
        self._kept = Kept()

    def _kept_for(self, weight: Tensor) -> Kept | None:
        """None unless frozen, and empty again if `weight` was replaced or changed in place."""
        if torch.compiler.is_compiling() or (kept := self._kept) is None:
            return None
        version = 0 if weight.is_inference() else weight._version
        if kept.source is not weight or kept.version != version:
            kept = Kept()
            kept.source, kept.version = weight, version
            self._kept, self._replays = kept, copy.copy(self._replays)
        return kept

    def _forget(self) -> None:
        if self._kept is not None:
            self._kept, self._replays = Kept(), copy.copy(self._replays)

    def _may_replay(self, input: Any) -> bool:
        """A first, quick test. `_replays.call` makes the others."""
        if torch.compiler.is_compiling() or self._replays is None or type(input) is not Tensor:
            return False
        return not input.is_cpu or "cpu" in self._replays.devices

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._forget()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        super()._load_from_state_dict(*args, **kwargs)
