"""The one training loop: stages in turn, on any device and number of processes, resumable at any step."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from fastpose.inference.run import WEIGHTS, write_tensors
from fastpose.runtime.devices import choose_device
from fastpose.training.checkpoint import Checkpoint, Position
from fastpose.training.logs import Logs
from fastpose.training.recipe import BaseRecipe
from fastpose.training.stage import Stage

_LOG_EVERY = 25
# At least, so that short stages do not spend their time validating.
_STEPS_PER_VALIDATION, _SECONDS_PER_VALIDATION = 200, 15
_MOST_VALIDATIONS = 4
_BAR = "{desc:<9} {percentage:3.0f}%|{bar:24}| {elapsed}<{remaining}{postfix}"


def launch(device: torch.device | str | None, precision: str) -> Fabric:
    """Fabric for this process alone, or for its place among those that torchrun started."""
    chosen = choose_device(device)
    local, world = (int(os.environ.get(name, "1")) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    fabric = Fabric(
        accelerator=chosen.type,
        devices=[chosen.index] if chosen.type == "cuda" and chosen.index and world == 1 else local,
        num_nodes=world // local,
        strategy="ddp" if world > 1 else "auto",
        precision="bf16-mixed" if precision == "bfloat16" else "32-true",
    )
    fabric.launch()
    return fabric


def seed_torch(device: torch.device, *key: int) -> None:
    """Random numbers depend on the step alone, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Trainer:
    """Writes the best weights, a checkpoint and the logs into `folder`. The run's clock began at `started`."""

    def __init__(
        self,
        fabric: Fabric,
        folder: Path,
        recipe: BaseRecipe,
        started: float,
        checkpoint_seconds: float,
        progress: bool,
    ):
        self.fabric, self.folder, self.recipe = fabric, folder, recipe
        self.started, self.checkpoint_seconds = started, checkpoint_seconds
        self.shows = progress and fabric.is_global_zero
        self.position = Position()
        self.logs: Logs | None = None
        self._saved_at = 0.0
        self._closing_seconds = 0.0  # what the last validation and its writes took

    def fit(self, model: nn.Module, stages: Sequence[Stage]) -> Position:
        model.to(self.fabric.device)
        if checkpoint := Checkpoint.read(self.folder):
            self.position = checkpoint.position
            model.load_state_dict(checkpoint.part("model/"))
        with ExitStack() as stack:
            if self.fabric.is_global_zero:
                self.logs = stack.enter_context(
                    closing(Logs(self.folder, self.position.step, self.position.log_size))
                )
            for index in range(self.position.stage, len(stages)):
                self._train(stages, index, checkpoint)
                checkpoint = None
                self.fabric.barrier()
                model.load_state_dict(load_file(self.folder / WEIGHTS))
                self.fabric.barrier()
                position = self.position
                position.history.append(
                    {"stage": stages[index].name, "steps": position.stage_step, "validation": position.best}
                )
                position.stage, position.stage_step, position.progress = index + 1, 0, 0.0
                if index + 1 < len(stages) and not stages[index + 1].continues:
                    position.best = None
                # The next stage overwrites the weights file, so its starting point has to be kept first.
                if index + 1 < len(stages) and self.fabric.is_global_zero:
                    Checkpoint.of(position, model).write(self.folder)
        return self.position

    def _clock(self) -> float:
        """The first process's, so that all take the same decisions."""
        return self.fabric.broadcast(time.monotonic() - self.started)

    def _deadline(self, stages: Sequence[Stage], index: int) -> float:
        shares = [stage.share for stage in stages]
        return 60 * (self.recipe.minutes or math.inf) * sum(shares[: index + 1]) / sum(shares)

    def _train(self, stages: Sequence[Stage], index: int, checkpoint: Checkpoint | None) -> None:
        stage, position, fabric = stages[index], self.position, self.fabric
        stage.requires_grad_(False)
        for module, _ in stage.rates():
            module.requires_grad_(True)
        deadline, begun = self._deadline(stages, index), time.monotonic()
        allowed = max(deadline - position.seconds, 1e-9)
        with fabric.autocast():
            stage.eval().prepare(lambda: (time.monotonic() - begun) / allowed)
        optimizer = stage.optimizer()
        if checkpoint:
            checkpoint.restore(optimizer)
            if "carried" in checkpoint.tensors:
                stage.carried = checkpoint.tensors["carried"][fabric.global_rank].to(fabric.device)
            self.started = (
                time.monotonic() - position.seconds
            )  # getting back here is not taken from the budget
        wrapped, stepper = fabric.setup(stage, optimizer)
        seconds = deadline - self._deadline(stages, index - 1)
        room = (
            seconds // _SECONDS_PER_VALIDATION
            if self.recipe.minutes
            else stage.steps // _STEPS_PER_VALIDATION
        )
        validations = max(1, min(_MOST_VALIDATIONS, room))
        position.seconds = self._saved_at = self._clock()
        losses: list[Tensor] = []
        stage.train()
        with tqdm(
            desc=stage.name,
            total=1.0,
            initial=position.progress,
            bar_format=_BAR,
            disable=not self.shows,
            mininterval=0.5 if os.isatty(2) else 30,
            maxinterval=30,
        ) as bar:
            for step in islice(self._steps(stage, index), position.stage_step, None):
                seed_torch(fabric.device, self.recipe.seed, position.step, fabric.global_rank)
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * stage.schedule(position.progress)
                loss = wrapped(step)
                fabric.backward(loss)
                if clipped := stage.clipped():
                    nn.utils.clip_grad_norm_(clipped, self.recipe.clip)
                stage.update(stepper)
                optimizer.zero_grad()
                losses.append(loss.detach())
                before = position.progress
                self._advance(stage, deadline - self._closing_seconds)
                bar.update(position.progress - bar.n)
                validates = int(position.progress * validations) > int(before * validations)
                due = validates or position.seconds - self._saved_at >= self.checkpoint_seconds
                saves = due and position.progress < 1
                if due or position.stage_step % _LOG_EVERY == 0:
                    bar.set_postfix_str(
                        self._review(stage, optimizer, losses, validates, saves), refresh=False
                    )
                if position.progress >= 1:
                    break

    def _steps(self, stage: Stage, index: int) -> Iterator[Any]:
        key = self.recipe.seed, index, self.fabric.global_rank
        return chain.from_iterable(stage.epoch(np.random.default_rng([*key, epoch])) for epoch in count())

    def _advance(self, stage: Stage, deadline: float) -> None:
        position = self.position
        before, position.seconds = position.seconds, self._clock()
        position.step += 1
        position.stage_step += 1
        if not self.recipe.minutes:
            position.progress = position.stage_step / stage.steps
        elif position.seconds >= deadline:
            position.progress = 1.0
        else:
            position.progress = 1 - (1 - position.progress) * (deadline - position.seconds) / (
                deadline - before
            )

    def _review(
        self, stage: Stage, optimizer: Optimizer, losses: list[Tensor], validates: bool, saves: bool
    ) -> str:
        """Log, validate, keep the best weights and checkpoint. Gives the progress bar's text."""
        position, fabric = self.position, self.fabric
        loss, error = float(fabric.all_reduce(torch.stack(losses).float().mean())), None  # type: ignore[arg-type]
        losses.clear()
        if not math.isfinite(loss):
            raise ValueError(
                f"training diverged at step {position.step}: try a lower --learning-rate in a new run"
            )
        if validates:
            with torch.no_grad():
                error = fabric.broadcast(stage.eval().validate() if fabric.is_global_zero else None)
            stage.train()
            if error is None or position.best is None or error < position.best:
                position.best = error
                if fabric.is_global_zero:
                    write_tensors(self.folder / WEIGHTS, stage.model.state_dict())
        if self.logs:
            rate = optimizer.param_groups[0]["lr"]
            position.log_size = self.logs.write(
                position.step, stage.name, position.seconds, rate, loss, error
            )
        if saves:
            carried = stage.carried
            if carried is not None:
                carried = fabric.all_gather(carried).view(-1, *carried.shape)  # type: ignore[union-attr]
            if fabric.is_global_zero:
                Checkpoint.of(position, stage.model, optimizer, carried).write(self.folder)
            self._saved_at = self._clock()
            if validates:
                self._closing_seconds = self._saved_at - position.seconds
        best = "" if position.best is None else f", best validation {position.best:.1f}"
        return f"step {position.stage_step}, loss {loss:.3f}{best}"
