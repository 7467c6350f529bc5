"""A pytest plug-in for `make sanitize`: runs the tests of the CPU kernels on the build in build/asan."""

from pathlib import Path

import pytest

import fastpose
from fastpose.runtime import cpu

BUILD = Path(__file__).parents[1] / "build" / "asan" / "fastpose"
BUILT = {path.name.split(".")[0].removeprefix("_cpu_"): path for path in BUILD.glob("_cpu_*")}


def pytest_configure():
    if not BUILT or not all(b"__asan_report" in path.read_bytes() for path in BUILT.values()):
        raise pytest.UsageError(f"{BUILD} holds no instrumented build: run make sanitize")
    fastpose.__path__.insert(0, str(BUILD))
    runnable = tuple(isa for isa in cpu.instruction_sets() if isa in BUILT)
    cpu.instruction_sets = lambda: runnable
    assert Path(cpu.kernels().__file__).parent == BUILD


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        return "isa" in item.fixturenames and item.callspec.params["isa"] in cpu.instruction_sets()

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
