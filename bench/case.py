"""What a benchmark is made of: a case, the contenders that enter it, and the runner that each builds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

import fastpose

OURS, FROZEN = "fastpose", "fastpose.freeze"


class UnavailableError(Exception):
    """This contender cannot run here, so it is skipped."""


@dataclass
class Runner:
    """A contender, ready to run. `call` returns the output and, in training, the gradients."""

    call: Callable[[], Sequence[Any]]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered outside the timed calls.
    results: Callable[[], Sequence[Any]] | None = None  # What to check, where `call` is random.
    release: Callable[[], object] | None = None  # Empties a memory pool of the contender's own.
    allocates: bool = True  # False where the call's memory is out of sight.
    kernel: str = ""

    def seconds(self, synchronise: Callable[[], None]) -> float:
        start = perf_counter()
        self.call()
        synchronise()
        return perf_counter() - start


class Contender(NamedTuple):
    """One way to do a case's work.

    The contenders of a `league` are compared with the one of ours that they name as `rival`, and its fastest "peer"
    counts. A "baseline" does less work, to show what an option costs. One that is "listed" is only shown.
    """

    name: str
    build: Callable[[], Runner]
    role: Literal["ours", "peer", "baseline", "listed"] = "ours"
    league: str = ""
    rival: str = ""


def peer(name: str, build: Callable[[], Runner], league: str = "", rival: str = OURS) -> Contender:
    return Contender(name, build, "peer", league or name, rival)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One shape in one mode. A family is a subclass, whose fields are the keys of a case file."""

    MODES: ClassVar[tuple[str, ...]] = ("infer", "train")
    UNIT: ClassVar[str] = "frames"
    TUNED_BY: ClassVar[str] = ""  # The module whose SWEEP lists the tuning choices of the op.

    layer: str
    name: str = ""
    mode: Literal["infer", "train"] = "infer"
    batch: int = 1
    device: str = "cpu"
    dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    autocast: bool = True
    contenders: tuple[str, ...] = ()

    def describe(self) -> str:
        raise NotImplementedError

    def entrants(self) -> Iterator[Contender]:
        """Cheap: the work is in each contender's `build`, which starts from the same seed."""
        raise NotImplementedError

    def reference(self) -> Runner:
        """The same work in stock torch, which every contender must agree with."""
        raise NotImplementedError

    def items(self) -> int:
        """How many of `UNIT` one call handles."""
        return self.batch

    def numbers(self) -> int:
        """Roughly how many numbers a call keeps in memory."""
        raise NotImplementedError

    def flops(self) -> int | None:
        """The operations of the textbook matrix products, where those are the work."""
        return None

    def tolerance(self) -> float:
        """The relative error, in norm, past which a result is not the same computation. Tests hold far tighter."""
        if self.dtype in ("bfloat16", "float16"):
            return 5e-2
        return 1e-2 if self.on_gpu and self.dtype == "float32" else 1e-4  # A GPU may use TF32.

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def training(self) -> bool:
        return self.mode == "train"

    @property
    def mixed(self) -> bool:
        return self.autocast and self.dtype in ("bfloat16", "float16")

    @property
    def placement(self) -> dict[str, Any]:
        """The arguments of `.to()` for weights and inputs."""
        return {"device": self.device, "dtype": getattr(torch, "float32" if self.mixed else self.dtype)}

    def widened(self) -> Self:
        return self if self.dtype == "float64" else replace(self, dtype="float32")

    def random(self, *shape: int, seed: int = 1) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(**self.placement).requires_grad_(self.training)

    def precision(self) -> AbstractContextManager[Any]:
        kind = torch.device(self.device).type
        return torch.autocast(kind, getattr(torch, self.dtype)) if self.mixed else nullcontext()

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), self.precision():
            yield

    def runner(self, forward: Callable[[], Tensor], leaves: Iterable[Tensor] = ()) -> Runner:
        """Runs `forward` and, in training, back-propagates a random cotangent to `leaves`."""
        if not self.training:
            return Runner(lambda: (forward(),), self.inference)
        inputs, cotangent = list(leaves), list[Tensor]()

        def step() -> Sequence[Tensor]:
            with self.precision():
                output = forward()
            if not cotangent:
                cotangent.append(torch.empty_like(output).copy_(self.random(*output.shape, seed=0).detach()))
            return output, *torch.autograd.grad(output, inputs, cotangent)

        return Runner(step)

    def explained(self, runner: Runner, layer: torch.nn.Module, input: Any) -> Runner:
        """`runner`, with the kernel that `layer(input)` takes on record."""
        with self.precision(), runner.context():
            return replace(runner, kernel=fastpose.explain(layer, input))
