"""The options of `pytest bench`, and what it adds to pytest-benchmark's JSON and to the terminal."""

import json
from collections import Counter
from pathlib import Path

import pytest

from bench import case_files, machine
from bench.recording import Entry, Recording
from bench.report import terminal
from bench.report.results import compact
from bench.tunings import swept
from fastpose.runtime import cpu

CPU_SETS = (
    "grid",
    "random",
    "options",
    "cells",
    "bf16",
    "converted",
    "spatial",
    "spatial-sweep",
    "trunk",
    "stream",
    "start-up",
)
GPU_SETS = "grid", "spatial", "gpu-large", "gpu-trunk"
ENTRIES, RECORDING = pytest.StashKey[list[Entry]](), pytest.StashKey[Recording]()
SAVED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    add = parser.getgroup("fastpose").addoption
    sets = ", ".join(case_files.set_names())
    add(
        "--cases", action="append", metavar="FILE", help=f"a TOML file of cases, or one of {sets}; may repeat"
    )
    add("--device", help="run every case on this device: cpu, cuda or cuda:N")
    add("--dtype", help="run every case in this dtype; the 16-bit ones mean autocast")
    add("--rounds", type=int, default=7, help="how often the contenders take turns (default 7)")
    add("--seconds", type=float, default=0.2, help="time for each contender, over all rounds (default 0.2)")
    add("--shape-seed", type=int, default=0, help="seed of the set of random shapes (default 0)")
    add("--sweep", action="store_true", help="also time each tuning choice of the GPU kernels")


def pytest_configure(config):
    option = config.option
    if not config.pluginmanager.hasplugin("benchmark"):
        raise pytest.UsageError(
            'pytest-benchmark is missing: run pip install ".[bench]" in the fastpose checkout'
        )
    if option.rounds < 1 or not 0 <= option.seconds <= 3600:
        raise pytest.UsageError("--rounds must be at least 1, and --seconds from 0 to 3600")
    option.benchmark_columns = option.benchmark_columns or ["median", "min", "iqr", "rounds"]
    config.stash[ENTRIES] = entries = list(_entries(option))
    if cpu.refusal() and not all(entry.case.on_gpu for entry in entries):
        raise pytest.UsageError(cpu.refusal())
    if isinstance(
        option.benchmark_json, Path
    ):  # It is opened only at the end, when a failure would lose the run.
        option.benchmark_json.parent.mkdir(parents=True, exist_ok=True)


def pytest_unconfigure(config):
    path = getattr(config.option, "benchmark_json", None)
    if isinstance(path, Path) and config.stash.get(SAVED, False):
        path.write_bytes(compact(json.loads(path.read_bytes())))


def _entries(option):
    overrides = {key: value for key in ("device", "dtype") if (value := getattr(option, key))}
    sources = option.cases or (GPU_SETS if overrides.get("device", "").startswith("cuda") else CPU_SETS)
    try:
        sets = [case_files.load(source, overrides, option.shape_seed) for source in dict.fromkeys(sources)]
    except case_files.CaseError as error:
        raise pytest.UsageError(str(error)) from None
    [(name, count)] = Counter(case_set.name for case_set in sets).most_common(1)
    if count > 1:
        raise pytest.UsageError(f"{count} sets of cases are called {name}: rename a file")
    for case_set in sets:
        for case in case_set.cases:
            entrants = [
                entrant for entrant in case.entrants() if entrant.name in (case.contenders or [entrant.name])
            ]
            for contender in [*entrants, *(swept(case, entrants) if option.sweep else ())]:
                yield Entry(case_set, case, contender)


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize("entry", metafunc.config.stash[ENTRIES], ids=lambda entry: entry.id)


@pytest.fixture(scope="session")
def recording(request):
    config = request.config
    selected = [
        item.callspec.params["entry"] for item in request.session.items if "entry" in item.fixturenames
    ]
    config.stash[RECORDING] = Recording(selected, config.option.rounds, config.option.seconds)
    return config.stash[RECORDING]


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    processor = machine_info["cpu"].get("brand_raw", machine_info["machine"])
    machine_info.clear()  # It names the host, and holds a clock rate that would make every comparison warn.
    machine_info.update(machine.describe(processor))


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_commit_info(commit_info):
    for key in commit_info.keys() - {"id", "dirty"}:
        del commit_info[key]


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(config, output_json):
    config.stash[SAVED] = True
    output_json["fastpose"] = config.stash[RECORDING].summary()
    for benchmark in output_json["benchmarks"]:
        benchmark["options"] = {}
        benchmark["stats"] = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value
            for key, value in benchmark["stats"].items()
            if key != "data" or config.option.benchmark_save_data
        }


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    recording = config.stash.get(RECORDING, None)
    if recording and recording.timings:
        terminalreporter.section("fastpose beside its peers")
        for line in terminal.summary(recording.timings):
            terminalreporter.write_line(line)
