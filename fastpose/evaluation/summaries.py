"""What the scores of both kinds of model are summed up with."""

from collections.abc import Collection, Sequence

import numpy as np


def accuracy_curve(errors: np.ndarray, thresholds: Sequence[float]) -> list[float]:
    """The per cent of errors within each threshold, of those that are not NaN. There must be one."""
    scored = np.sort(errors[~np.isnan(errors)])
    return (100 * np.searchsorted(scored, thresholds, side="right") / len(scored)).tolist()


def two_columns(rows: Collection[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}".rstrip() for name, value in rows)
