"""The vocabulary that the reference, the Function and the back ends share.

Maps are (N, S, H, W), weights (J, S, kh, kw), biases (J, S) and log-energies (N, J, H, W).
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Protocol

from torch import Tensor

# A float32 transform is off by about `e` at every pixel, and the log divides that by the message:
#     e = UNIT_ROUNDOFF * min(NORM_FACTOR * |map|_2 * |prior|_2, PEAK_FACTOR * peak)
# where `peak` bounds the whole convolution: a peak that falls off the map still leaves its round-off there.
# A (sample, joint) is redone in float64 unless the sum over sources of e / (message + bias) <= TOLERANCE.
UNIT_ROUNDOFF = 2.0**-24
NORM_FACTOR = 6.0
PEAK_FACTOR = 12.0
TOLERANCE = 1e-2
# It is also redone if every source's message falls off the map, all but this share of the convolution's peak.
LEAST_SHARE = 1e-3

# softplus(bias) is held at or above this, so that no log is infinite and no reciprocal overflows float32.
LEAST_BIAS = 1e-30


class Axis(NamedTuple):
    """One axis of the convolution, with the kernel cropped to the offsets that can occur in the map.

    Put the map and the cropped kernel at index 0 of a cyclic convolution of `length` or more, and the
    message is its indices `centre` to `centre + size`.
    """

    size: int  # of the map
    kernel: int  # of the weight
    start: int  # the first index of the weight that is used
    taps: int  # how many are used
    centre: int  # the index of offset 0 among those

    @property
    def length(self) -> int:
        return self.size + self.centre

    @property
    def used(self) -> slice:
        return slice(self.start, self.start + self.taps)

    @property
    def kept(self) -> slice:
        return slice(self.centre, self.length)


class Plan(NamedTuple):
    """All that a call depends on, apart from its tensors."""

    rows: Axis
    columns: Axis
    beta: float
    eps: float


def crop(size: int, kernel: int) -> Axis:
    before, after = min(kernel // 2, size - 1), min((kernel - 1) // 2, size - 1)
    return Axis(size, kernel, kernel // 2 - before, before + 1 + after, before)


def make_plan(heatmaps: Tensor, weight: Tensor, beta: float, eps: float) -> Plan:
    (height, width), (kh, kw) = heatmaps.shape[-2:], weight.shape[-2:]
    return Plan(crop(height, kh), crop(width, kw), beta, eps)


@lru_cache(maxsize=1024)
def smooth_length(least: int, primes: tuple[int, ...] = (2, 3, 5)) -> int:
    """The shortest length of `least` or more that has no other prime factors."""
    rest = least
    for prime in primes:
        while rest % prime == 0:
            rest //= prime
    return least if rest == 1 else smooth_length(least + 1, primes)


class Saved(NamedTuple):
    """All that the backward pass keeps from the forward pass."""

    heatmaps: Tensor
    weight: Tensor
    bias: Tensor
    redone: Tensor


class Gradients(NamedTuple):
    """Uninitialised tensors for a back end to fill; None where no gradient is wanted."""

    heatmaps: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Kernels(Protocol):
    """A back end. Its tensors are checked, contiguous, not empty, and all float32 or all float64."""

    def refusal(self, plan: Plan, heatmaps: Tensor, weight: Tensor) -> str | None:
        """Why it cannot run this call, or None. It may look only at shapes, dtypes and devices."""

    def describe(self, plan: Plan, heatmaps: Tensor, weight: Tensor) -> str:
        """The kernel that it would run, and why."""

    def spectra_layout(self) -> Hashable:
        """What decides the order of the bins, apart from the plan. Spectra suit only the layout that made them."""

    def spectra(self, plan: Plan, weight: Tensor) -> Tensor:
        """The transformed priors in the back end's own layout, which a frozen layer keeps for `forward`."""

    def forward(
        self, plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor, spectra: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the log-energies, and (N, J) uint8 flags that are non-zero where they had to be redone.

        A NaN in a sample's maps gives NaN in that sample's result, and in no other.
        """

    def backward(self, plan: Plan, saved: Saved, dout: Tensor, gradients: Gradients) -> None:
        """Recompute the messages, each at the precision that `forward` found, and fill every wanted gradient.

        The maps' gradient is zero where `heatmaps < eps`, and the weight's is zero outside the crop.
        """
