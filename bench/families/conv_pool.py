"""One convolutional stage."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

import fastpose
from bench.case import OURS, Case, Contender, Runner, peer
from bench.peers import stock


@dataclass(frozen=True, kw_only=True)
class ConvPool(Case):
    TUNED_BY = "fastpose.ops.conv_pool.gpu"

    input: int
    channels: int
    kernel: int
    height: int
    width: int
    padding: int = 0

    def __post_init__(self) -> None:
        if min(self._convolved) < 2:
            raise ValueError(
                f"a kernel of {self.kernel} leaves nothing to pool of {self.height} x {self.width}"
            )

    @property
    def _convolved(self) -> list[int]:
        return [size + 2 * self.padding - self.kernel + 1 for size in (self.height, self.width)]

    def describe(self) -> str:
        stage = f"ConvReluPool ({self.input}, {self.channels}, {self.kernel})"
        return (
            f"{stage}, {self.height} x {self.width}, batch {self.batch}"
            + f", padding {self.padding}" * bool(self.padding)
        )

    def numbers(self) -> int:
        rows, columns = self._convolved
        maps = self.input * self.height * self.width + self.channels * rows * columns
        return 4 * (self.batch * maps + self.input * self.channels * self.kernel**2)

    def flops(self) -> int | None:
        """None in training, where the pool's sparsity spares most of the textbook products."""
        rows, columns = self._convolved
        products = (
            self.batch * (rows // 2 * 2) * (columns // 2 * 2) * self.input * self.channels * self.kernel**2
        )
        return None if self.training else 2 * products

    def tolerance(self) -> float:
        """A rounding error of e changes the winner in a share of about e of the pools, and their whole gradient."""
        return super().tolerance() ** (0.5 if self.training else 1)

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(ours=True))
        yield peer("stock layers", self.reference)

    def reference(self) -> Runner:
        return self._run(ours=False)

    def _run(self, ours: bool) -> Runner:
        stage = fastpose.nn.ConvReluPool(self.input, self.channels, self.kernel, padding=self.padding)
        layer = (stage if ours else stock.rebuilt(stage)).to(**self.placement)
        x = self.random(self.batch, self.input, self.height, self.width).detach()
        # One or three channels are an image, which needs no gradient.
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_(self.training and self.input > 3)
        runner = self.runner(lambda: layer(x), [*layer.parameters(), *[x] * x.requires_grad])
        return self.explained(runner, layer, x) if ours else runner
