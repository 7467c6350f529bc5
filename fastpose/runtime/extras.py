"""Imports of the libraries that a plain install leaves out."""

from importlib import import_module
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional library is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra which brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed: run pip install ".[{extra}]" in the fastpose checkout'
        ) from error
