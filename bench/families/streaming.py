"""A stream's step, from the sensor's frame to the pose, beside run times that are given the finished crop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

import fastpose
from bench.case import OURS, Case, Contender, Runner, UnavailableError, peer
from bench.peers import runtimes, stock
from fastpose import data
from fastpose.data.rendering import CAMERA, render
from fastpose.data.skeleton import THESIS
from fastpose.inference.run import WEIGHTS, Run, write_tensors
from fastpose.models.depth import Architecture, DepthNetwork

_CROP = data.Crop(size=(2.1, 1.2), reach=0.75, max_area=3.0)
_BARE = "ONNX Runtime or OpenVINO, on the bare network"


def write_run(
    folder: Path, architecture: Architecture, model: nn.Module, camera: data.Camera, window: int = 20
) -> Path:
    """A run of `model` as it is, with no training."""
    Run(folder, architecture, THESIS, camera, _CROP, None, None, 30.0, window, {"finished": True}).write()
    write_tensors(folder / WEIGHTS, model.state_dict())
    return folder


@cache
def _footage(width: int, height: int) -> tuple[np.ndarray, data.Camera]:
    camera = CAMERA.resized(width, height)
    with TemporaryDirectory() as folder:
        take = render(["wave"], folder, subjects=1, frames=24, camera=camera).recordings[0]
        return take.frames.read(0, len(take)), take.camera


class _Bare(nn.Module):
    """One crop per camera to offsets, from a zero state."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, crops: Tensor) -> Tensor:
        return self.network.estimate(self.network.features(crops)[:, None])[0].offsets[:, 0]


@dataclass(frozen=True, kw_only=True)
class Streaming(Case):
    """`batch` is the number of cameras. Each contender is checked on the offsets of the first frame."""

    MODES: ClassVar[tuple[str, ...]] = ("infer",)

    model: Literal["cnn", "rnn", "lstm", "gru", "deep-lstm"]
    width: int = 320
    height: int = 240

    def describe(self) -> str:
        return f"{self.model}, {self.batch} x {self.width} x {self.height}"

    def numbers(self) -> int:
        return 100_000_000 + (1_500_000 + 24 * self.width * self.height) * self.batch

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, self._stream)
        yield peer("eager torch", self.reference)
        if not self.on_gpu:
            yield from runtimes.contenders(self._bare, _BARE, OURS)

    def _network(self) -> DepthNetwork:
        network = DepthNetwork(Architecture(self.model, len(THESIS))).eval().requires_grad_(False)
        for name, parameter in network.named_parameters():
            if "weight_ch" in name:  # Zero peepholes cost us as much as any, and let the stock twin agree.
                parameter.zero_()
            elif name.endswith(
                "output.weight"
            ):  # Offsets the size of a body's, which rounding does not swamp.
                parameter.normal_(std=0.5)
        return network

    def _stock(self) -> Any:
        network = self._network()
        network.fold()
        return stock.rebuilt(network).eval()

    def _frames(self) -> tuple[list[np.ndarray], data.Camera]:
        """(cameras, H, W) for each step."""
        frames, camera = _footage(self.width, self.height)
        return [frames.take(range(at, at + self.batch), 0, mode="wrap") for at in range(len(frames))], camera

    def _bare(self) -> tuple[nn.Module, Tensor]:
        frames, camera = self._frames()
        return _Bare(self._stock()), torch.from_numpy(_CROP(frames[0], camera)[0])

    def _stream(self) -> Runner:
        if self.dtype not in ("float32", "bfloat16"):
            raise UnavailableError("the estimator computes in float32 or bfloat16")
        frames, camera = self._frames()
        with TemporaryDirectory() as folder:
            run = write_run(Path(folder), Architecture(self.model, len(THESIS)), self._network(), camera)
            stream = fastpose.load(run, self.device, precision=self.dtype).stream(self.batch)
        feed = cycle(frame[0] if self.batch == 1 else frame for frame in frames)

        def first_offsets() -> Sequence[np.ndarray]:
            stream.reset()
            return (_CROP.encode(stream.step(frames[0]).joints, _CROP(frames[0], camera)[1], camera),)

        return Runner(lambda: (stream.step(next(feed)).joints,), results=first_offsets)

    def reference(self) -> Runner:
        """The loop that a user would write on stock layers, with our crop."""
        (frames, camera), network = self._frames(), self._stock().to(self.device)
        room, feed, state = data.Room(camera), cycle(frames), None

        def offsets(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nonlocal state
            crops, centres = _CROP(room.remove(frame), camera)
            estimate, state = network.estimate(
                network.features(torch.from_numpy(crops).to(self.device))[:, None], state
            )
            return estimate.offsets[:, 0].cpu().numpy(), centres

        return Runner(
            lambda: (_CROP.decode(*offsets(next(feed)), camera),),
            self.inference,
            lambda: offsets(frames[0])[:1],
        )
