"""Numbers as the report writes them. None becomes an empty cell."""

import math

from bench.report.results import Timing


def rounded(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else rounded(1e3 * seconds)


def mebibytes(size: float | None) -> str:
    return "" if size is None else f"{size / 2**20:,.1f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 10 else 1}f}x"


def cost(speedup: float | None) -> str:
    """The extra time, where the other side does less."""
    return "" if speedup is None else f"{1 / speedup - 1:+.0%}"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def throughput(timing: Timing) -> str:
    return f"{rounded(timing.throughput)} {timing.unit}/s"
