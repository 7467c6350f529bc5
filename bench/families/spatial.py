"""The spatial model and the heat-map decoder."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

import fastpose
from bench.case import FROZEN, OURS, Case, Contender, Runner, peer
from bench.peers.cuda_graph import captured
from bench.peers.spatial import DirectModel
from fastpose.evaluation.spatial_peer import PIECES, FFTModel, workload
from fastpose.nn import SpatialModel

# Above this many multiply-adds direct convolution takes seconds, so it runs only where a case asks for it.
_DIRECT_LIMIT = 3e8
# Large histogram priors take longer to make than to time.
_workload = lru_cache(1)(workload)


@dataclass(frozen=True, kw_only=True)
class Spatial(Case):
    TUNED_BY = "fastpose.ops.spatial.gpu_plan"
    UNIT = "samples"

    joints: int
    height: int
    width: int
    kernel: int = 0
    precise: bool = False

    def describe(self) -> str:
        shape = f"{self.joints} joints, {self.height} x {self.width}" + f", priors {self.kernel}" * bool(
            self.kernel
        )
        return f"{shape}, batch {self.batch}" + ", float64 path" * self.precise

    @property
    def _kernel_size(self) -> tuple[int, int]:
        return self.kernel or 2 * self.height, self.kernel or 2 * self.width

    def numbers(self) -> int:
        rows, columns = self._kernel_size
        return self.joints**2 * (16 * rows * columns + 4 * self.batch * self.height * self.width)

    def tolerance(self) -> float:
        return max(super().tolerance(), 1e-2 if self.training else 1e-3)

    def entrants(self) -> Iterator[Contender]:
        # torch.fft in float32 gives NaN on the precise workload, and it has no 16-bit transforms of these lengths.
        stock = replace(self, dtype="float64") if self.precise else self.widened()
        # Pieces that fit a CPU's caches are far too small for a GPU.
        pieces = {"whole": None, "pieces-32M": 32 << 20} if self.on_gpu else PIECES

        def transforms(league: str, rival: str, cached: bool) -> Iterator[Contender]:
            for name, size in pieces.items():
                model = partial(FFTModel, piece_bytes=size, cached=cached)
                yield peer(name + ", cached" * cached, partial(stock._run, model), league, rival)

        eager = [Contender(OURS, self.ours), *transforms("torch.fft", OURS, cached=False)]
        yield from eager
        rows, columns = self._kernel_size
        work = self.joints**2 * self.batch * self.height * self.width * rows * columns
        if work <= _DIRECT_LIMIT or "conv2d" in self.contenders:
            yield Contender("conv2d", partial(stock._run, DirectModel), "listed", "torch.fft", OURS)
        if self.on_gpu:
            yield from map(captured, eager)
        if not self.training:
            yield Contender(FROZEN, lambda: self._run(fastpose.freeze))
            yield from transforms("torch.fft with cached spectra", FROZEN, cached=True)

    def _workload(self) -> tuple[SpatialModel, Tensor]:
        size = self.height, self.width
        layer, maps = deepcopy(_workload(self.joints, size, self.batch, self._kernel_size, self.precise))
        return layer.to(**self.placement), maps.to(**self.placement).requires_grad_(self.training)

    def _run(self, wrap: Callable[[SpatialModel], nn.Module]) -> Runner:
        layer, maps = self._workload()
        model = wrap(layer)
        return self.runner(lambda: model(maps), [maps, *layer.parameters()])

    def ours(self) -> Runner:
        layer, maps = self._workload()
        return self.explained(self.runner(lambda: layer(maps), [maps, *layer.parameters()]), layer, maps)

    def reference(self) -> Runner:
        exact = replace(self, dtype="float64") if self.precise else self
        return exact._run(partial(FFTModel, piece_bytes=None if self.on_gpu else 8 << 20))


@dataclass(frozen=True, kw_only=True)
class Decoder(Case):
    MODES = ("infer",)
    UNIT = "samples"

    joints: int
    height: int
    width: int

    def describe(self) -> str:
        return f"decode_heatmaps, {self.joints} joints, {self.height} x {self.width}, batch {self.batch}"

    def numbers(self) -> int:
        return 4 * self.batch * self.joints * self.height * self.width

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, self._run)
        yield peer("torch ops", self.reference)

    def _run(self) -> Runner:
        corner = torch.tensor([self.width - 1, self.height - 1])
        xy = torch.rand(self.batch, self.joints, 2) * corner
        maps = fastpose.functional.heatmap_targets(xy, (self.height, self.width)).to(**self.placement)
        return Runner(lambda: fastpose.functional.decode_heatmaps(maps))

    def reference(self) -> Runner:
        return replace(self._run(), context=lambda: fastpose.backend("reference"))
