"""`pytest bench` and bench/gpu.sh, as processes."""

import json
import os
import platform
import subprocess
import sys
from time import monotonic

from bench import CHECKOUT
from bench.report.__main__ import write_report
from bench.stages import Stage

GPU_TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_right(): assert 1 == 1
def test_wrong(): assert 1 == 2
"""
SANITIZER = """#!/bin/sh
case "$*" in *racecheck*) echo "========= RACECHECK SUMMARY: 1 hazard displayed"; exit 86;; esac
shift 6
exec "$@"
"""


def pytest_bench(*arguments, cwd):
    command = sys.executable, "-m", "pytest", CHECKOUT / "bench", "-p", "no:cacheprovider", *arguments
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_own_cases_are_saved_and_a_regression_fails_the_comparison(tmp_path):
    (tmp_path / "mine.toml").write_text("[[case]]\nname = 'a|b'\nlayer = 'GRUCell'\ninput = 3\nhidden = 4\n")
    options = "--cases", "mine.toml", "--seconds=0.01", "-k", "infer"
    first = pytest_bench(*options, "--benchmark-save=before", cwd=tmp_path)
    assert "2 passed" in first.stdout and "against torch.nn" in first.stdout, first.stdout + first.stderr

    [saved] = tmp_path.glob(".benchmarks/*/0001_before.json")
    assert not any(
        private in saved.read_text() for private in (str(CHECKOUT), f'"{platform.node()}"', '"data"')
    )
    document = json.loads(saved.read_text())
    assert [row["stats"]["rounds"] for row in document["benchmarks"]] == [7, 7]
    assert document["fastpose"]["fma_limit"] > 0
    assert r"| a\|b |" in write_report([saved], tmp_path / "report").read_text()

    document["benchmarks"][0]["stats"]["median"] = 1e-9
    document["benchmarks"][1]["stats"]["median"] = 1e3
    saved.write_text(json.dumps(document))
    second = pytest_bench(
        *options, "--benchmark-compare", "--benchmark-compare-fail=median:20%", cwd=tmp_path
    )
    assert second.returncode and second.stderr.count("has failed") == 1, second.stdout + second.stderr
    assert "mine: a|b: infer" in second.stdout and "machine_info is different" not in second.stderr


def test_gpu_script_rehearsal_goes_on_past_failures(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_kernels.py").write_text(GPU_TESTS)
    (tmp_path / "tests" / "test_extra.py").write_text("import a_library_that_is_not_there")
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    environment |= {
        "PYTHON": sys.executable,
        "OUT": f"{tmp_path}/copy",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    command = CHECKOUT / "bench" / "gpu.sh", "--rehearse", "--tests", "tests", "--out", "results"
    child = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert child.returncode == 1 and not child.stderr, child.stdout + child.stderr

    results = tmp_path / "results" / "gpu-rehearsal.json"
    assert results.read_bytes() == (tmp_path / "copy" / results.name).read_bytes()
    stages = json.loads(results.read_text())["fastpose"]["stages"]
    assert {name: stage["outcome"] for name, stage in stages.items()} == {
        "tests": "failed with status 1",
        "memcheck": "passed",
        "racecheck": "failed with status 86",
        "tiny": "passed",
    }, child.stdout
    tests = stages["tests"]
    # A checkout inside the temporary folder gives the names a prefix.
    named = [[name.rpartition(".")[2] for name in tests[key]] for key in ("failed", "lacking a library")]
    assert tests["passed"] == 1 and named == [["test_kernels::test_wrong"], ["test_extra"]]
    assert stages["racecheck"]["summary"] == ["RACECHECK SUMMARY: 1 hazard displayed"]
    assert "assert 1 == 2" in results.with_suffix(".log").read_text()
    page = write_report([results], tmp_path / "report").read_text()
    assert "| racecheck | failed with status 86 |" in page


def test_a_stages_children_hear_the_interrupt(tmp_path):
    os.mkfifo(ready := tmp_path / "ready")
    child = f"""import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
open({str(ready)!r}, "w").close()
print("heard" if signal.sigtimedwait([signal.SIGINT], 60) else "")"""
    stage = Stage(["sh", "-c", 'trap : INT; "$0" -c "$1"; :', sys.executable, child], tmp_path / "log")
    ready.read_text()
    stage.finish(monotonic())
    assert "heard" in (tmp_path / "log").read_text()


def test_a_stage_that_hangs_is_ended(tmp_path):
    stage = Stage(["sleep", "600"], tmp_path / "log")
    assert stage.finish(monotonic())["outcome"] == "ran out of time" and stage.process.poll() is not None
