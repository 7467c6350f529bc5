"""Says which kernel a layer would run."""

from typing import Any

from torch import nn


def explain(layer: nn.Module, input: Any) -> str:
    """Which kernel `layer(input)` would run under the current back end and autocast state, and why."""
    if not hasattr(layer, "_explain"):
        kind = type(layer)
        return f"torch: {kind.__module__}.{kind.__qualname__} is not a fastpose layer"
    return layer._explain(input)  # type: ignore[operator]
