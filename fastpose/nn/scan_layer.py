"""What the recurrent layers and the cells share: reading their weights, live or frozen."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.scan import Weights


class _Kept:
    """A frozen layer's network, with all that was packed from it. Copies and pickles start empty."""

    network: Network | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()


class ScanLayer(nn.Module):
    _kept: _Kept | None = None

    def _describe(self) -> Network:
        raise NotImplementedError

    def _weights(self, names: Sequence[Sequence[str]]) -> list[Weights]:
        """The weights as they are now. Pruning and parametrizations move them out of the quick dictionary."""
        stored = self._parameters
        return [
            Weights(
                *[(stored[name] if name in stored else getattr(self, name)) if name else None for name in row]
            )
            for row in names[1:]
        ]

    def _network(self) -> Network:
        kept = self._kept
        if kept is None or torch.compiler.is_compiling():
            return self._describe()
        if kept.network is None:
            kept.network = interface.frozen(self._describe())
        return kept.network

    def _freeze(self) -> None:
        self._kept = _Kept()

    def _forget(self) -> None:
        if self._kept is not None:
            self._kept = _Kept()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._forget()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        super()._load_from_state_dict(*args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call our kernels, so it gets torch's layer on the same parameters."""
        from fastpose.nn.swap import revert

        return revert(copy.copy(self))
