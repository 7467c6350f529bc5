"""All that an interrupted run needs to continue, in one file that holds no code."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from fastpose.data.errors import reading
from fastpose.inference.run import write_tensors

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Position:
    stage: int = 0
    stage_step: int = 0
    progress: float = 0.0  # through the stage, from 0 to 1
    step: int = 0
    seconds: float = 0.0
    best: float | None = None
    log_size: int = 0
    history: list[dict] = field(default_factory=list)  # one entry per finished stage


@dataclass
class Checkpoint:
    position: Position
    tensors: dict[str, Tensor]

    @classmethod
    def of(
        cls,
        position: Position,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        carried: Tensor | None = None,
    ) -> "Checkpoint":
        """`carried` has every process's state along its first axis."""
        tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
        for index, state in (optimizer.state_dict()["state"] if optimizer else {}).items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        return cls(position, tensors if carried is None else {**tensors, "carried": carried})

    def write(self, folder: Path) -> None:
        write_tensors(folder / CHECKPOINT, self.tensors, {"position": json.dumps(asdict(self.position))})

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint | None":
        if not (folder / CHECKPOINT).exists():
            return None
        with reading(folder / CHECKPOINT, "a checkpoint"), safe_open(folder / CHECKPOINT, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            return cls(Position(**json.loads(file.metadata()["position"])), tensors)

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }

    def restore(self, optimizer: Optimizer) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for key, tensor in self.part("optimizer/").items():
            index, name = key.split("/")
            if tensor.ndim:  # fused optimisers walk a weight and its state in memory order
                tensor = weights[int(index)].detach().clone().copy_(tensor)
            state.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
