"""The depth networks as `fastpose train` builds them: a whole training step, or the bare network's answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import fastpose
from bench.case import FROZEN, OURS, Case, Contender, Runner, peer
from bench.peers import runtimes, stock
from fastpose.models.cnn import CROP_SHAPE
from fastpose.models.depth import Architecture, DepthNetwork

_JOINTS = 14


class _Clips(nn.Module):
    """Crops (batch, steps, rows, columns) to the network's outputs."""

    def __init__(self, network: DepthNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, crops: Tensor) -> Tensor:
        features = self.network.features(crops.flatten(0, 1))
        return self.network.outputs(features.view(*crops.shape[:2], -1))[0]


@dataclass(frozen=True, kw_only=True)
class DepthModel(Case):
    model: Literal["cnn", "rnn", "lstm", "gru", "bilstm", "deep-lstm", "deep-bilstm"]
    steps: int
    as_published: bool = False

    def describe(self) -> str:
        return f"{self.model}{' as published' * self.as_published}, {self.steps} x {self.batch}"

    def items(self) -> int:
        return self.steps * self.batch

    def numbers(self) -> int:
        return 100_000_000 + 1_500_000 * self.items()

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(ours=True))
        yield peer("stock layers", self.reference)
        if self.training:
            return
        yield Contender(FROZEN, self._frozen)
        if not self.on_gpu and self.dtype != "float64":
            yield from runtimes.contenders(lambda: self.widened()._workload(ours=False))

    def reference(self) -> Runner:
        return self._run(ours=False)

    def _workload(self, ours: bool) -> tuple[nn.Module, Tensor]:
        network = DepthNetwork(Architecture(self.model, _JOINTS, as_published=self.as_published))
        for name, parameter in network.named_parameters():
            if "weight_ch" in name:  # Zero peepholes cost us as much as any, and let the stock twin agree.
                nn.init.zeros_(parameter)
        if not self.training:
            network.eval().fold()
        model = _Clips(network) if ours else stock.rebuilt(_Clips(network))
        crops = self.random(self.batch, self.steps, *CROP_SHAPE).detach()
        return model.to(**self.placement).train(self.training), crops

    def _frozen(self) -> Runner:
        model, crops = self._workload(ours=True)
        frozen = fastpose.freeze(model)
        return self.runner(lambda: frozen(crops))

    def _run(self, ours: bool) -> Runner:
        model, crops = self._workload(ours)
        if not self.training:
            return self.runner(lambda: model(crops))
        targets = self.random(self.batch, self.steps, 3 * _JOINTS, seed=2).detach()
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

        def step() -> Sequence[Tensor]:
            with self.precision():
                loss = nn.functional.mse_loss(model(crops), targets)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return (loss,)

        def without_dropout() -> Sequence[Tensor]:
            with self.inference():
                outputs = model.eval()(crops[:1])
            model.train()
            return (outputs,)

        return Runner(step, results=without_dropout)
