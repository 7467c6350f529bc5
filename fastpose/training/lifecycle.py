"""Beginning, resuming and finishing a run's folder, whatever the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from lightning_fabric import Fabric

from fastpose.data import DataError
from fastpose.evaluation.protocol import seen_by
from fastpose.inference.run import DESCRIPTION, StoredRun
from fastpose.runtime.atomic import DRAFT_PREFIX
from fastpose.training.checkpoint import CHECKPOINT
from fastpose.training.recipe import BaseRecipe

Kind = TypeVar("Kind", bound=BaseRecipe)

_LOCK = ".lock"


def record(data: Path, recipe: BaseRecipe, split: dict[str, Any], parent: StoredRun | None) -> dict[str, Any]:
    """What a new run notes of its training."""
    return {
        "finished": False,
        "data": str(data),
        "init": parent and str(parent.folder.absolute()),
        "recipe": asdict(recipe),
        "split": split,
        "seen_before": sorted(seen_by(parent)) if parent else [],
    }


def resumed_recipe(kind: type[Kind], earlier: StoredRun, model: str, options: dict[str, Any]) -> Kind:
    recipe = kind(**earlier.training["recipe"])
    begun = {"model": earlier.architecture.name, **asdict(recipe)}
    asked = {"model": model, **asdict(kind(**options))}
    for name in ("model", *options):
        if asked[name] != begun[name]:
            raise ValueError(
                f"{earlier.folder}: began with {name.replace('_', '-')} {begun[name]}, not {asked[name]};"
                " to train on under other options, start a new run with --init"
            )
    return recipe


def check_same_setting(earlier: StoredRun, run: StoredRun) -> None:
    if earlier.training["split"] != run.training["split"]:
        raise DataError(
            f"{earlier.folder}: began on other recordings or labels than {run.training['data']} holds"
        )
    if earlier.training["processes"] != run.training["processes"]:
        raise ValueError(
            f"{earlier.folder}: began with {earlier.training['processes']} processes; resume with as many"
        )


@contextmanager
def claimed(folder: Path, fabric: Fabric, resumed: bool) -> Iterator[None]:
    """Holds `folder` for this run alone. A new run needs it empty."""
    with ExitStack() as stack:
        if fabric.is_global_zero:
            if not resumed:
                check_unused(folder)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout:
                raise ValueError(f"{folder}: another process is training this run") from None
            for draft in folder.glob(f"{DRAFT_PREFIX}*"):
                draft.unlink()
        fabric.barrier()
        yield


def check_unused(folder: Path) -> None:
    if (folder / DESCRIPTION).exists():
        raise FileExistsError(
            f"{folder}: already holds a run; continue it with --resume, or choose another --out"
        )
    if folder.exists() and (
        not folder.is_dir() or any(not entry.name.startswith(".") for entry in folder.iterdir())
    ):
        raise FileExistsError(f"{folder}: is not an empty folder; choose another --out")


def begin(run: StoredRun, fabric: Fabric, resumed: bool) -> None:
    if fabric.is_global_zero and not resumed:
        run.write()
    fabric.barrier()


def finish(run: StoredRun, fabric: Fabric, history: list[dict], seconds: float) -> None:
    run.training |= {"finished": True, "stages": history, "seconds": round(seconds, 1)}
    if fabric.is_global_zero:
        run.write()
        (run.folder / CHECKPOINT).unlink(missing_ok=True)
    fabric.barrier()
