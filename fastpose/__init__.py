"""Fused recurrent and spatial-model kernels for PyTorch, and the pose estimators built on them.

Public names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastpose import functional as functional
    from fastpose import nn as nn
    from fastpose.dispatch import evaluate as evaluate
    from fastpose.dispatch import load as load
    from fastpose.dispatch import train as train
    from fastpose.inference.export import export as export
    from fastpose.nn.explain import explain as explain
    from fastpose.nn.freeze import freeze as freeze
    from fastpose.nn.swap import convert as convert
    from fastpose.nn.swap import revert as revert
    from fastpose.runtime.backend import backend as backend

__version__ = "0.1.0"

_SUBMODULES = ("functional", "nn")
_HOMES = {
    "backend": "runtime.backend",
    "convert": "nn.swap",
    "evaluate": "dispatch",
    "explain": "nn.explain",
    "export": "inference.export",
    "freeze": "nn.freeze",
    "load": "dispatch",
    "revert": "nn.swap",
    "train": "dispatch",
}
__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"fastpose.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastpose' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"fastpose.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
