"""Runs the GPU tests, compute-sanitizer and the benchmarks, and writes one JSON file that bench.report reads."""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any
from xml.etree import ElementTree

from bench import CHECKOUT
from bench.report.results import FORMAT, compact
from bench.stages import GRACE, Stage

PARTS = "tests", "sanitizer", "benchmarks", "sweep"
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
# One process each, the most important first: a kernel's fault spoils every later launch of its process.
BENCHMARKS = {
    "grid": ["--cases=grid"],
    "spatial": ["--cases=spatial"],
    "grid-bfloat16": ["--cases=grid", "--dtype=bfloat16"],
    "trunk": ["--cases=gpu-trunk"],
    "large": ["--cases=gpu-large"],
}
# A word in the names of each op's cases. Every tuning compiles, so one op must not use up the others' time.
SWEEPS = {"recurrent": "LSTM", "spatial": "joints", "conv-pool": "ConvReluPool"}
REHEARSAL = {"tiny": ["--cases=tiny", "--rounds=2", "--seconds=0"]}
_CHECKS_SHARE = 0.4  # Of the time, when there is also something to measure.


class Session:
    def __init__(self, args: argparse.Namespace, scratch: Path, cleanup: ExitStack) -> None:
        self.args, self.scratch, self.cleanup = args, scratch, cleanup
        self.deadline = monotonic() + 60 * args.minutes - GRACE
        self.device = "cpu" if args.rehearse else "cuda"
        self.stages: dict[str, dict[str, Any]] = {}

        import torch  # Takes seconds, which count against the deadline.

        from bench import machine

        if not (args.rehearse or torch.cuda.is_available()):
            sys.exit("bench/gpu.sh: torch sees no CUDA device; --rehearse runs the same steps on the CPU")
        card = "rehearsal" if args.rehearse else torch.cuda.get_device_name()
        self.stem = "-".join(
            ["gpu", *re.findall(r"[a-z0-9]+", card.lower().removeprefix("nvidia")), *args.only]
        )
        self.isa = {"AVX512": "avx512", "AVX2": "avx2"}.get(
            torch.backends.cpu.get_cpu_capability(), "portable"
        )
        self.document: dict[str, Any] = {
            "machine_info": machine.describe(platform.machine()),
            "commit_info": {"id": "unknown"},
            "datetime": datetime.now(UTC).isoformat(),
            "benchmarks": [],
            "fastpose": {
                "format": FORMAT,
                "fma_limit": None,
                "failed": [],
                "skipped": [],
                "stages": self.stages,
            },
        }

    def start(self, name: str, *command: str | Path, **environment: str) -> Stage:
        stage = Stage(command, self.scratch / f"{name}.log", environment)
        self.cleanup.callback(stage.kill)
        return stage

    def check(self, parts: set[str], deadline: float) -> None:
        """Nothing here is timed, so it all runs side by side."""
        sanitizers = self._start_sanitizers() if "sanitizer" in parts else {}
        if not any(CHECKOUT.glob("fastpose/_cpu_*")):
            build = self.start(
                "build", sys.executable, "setup.py", "build_ext", "--inplace", FASTPOSE_ISAS=self.isa
            )
            self.record("build", build.finish((monotonic() + deadline) / 2))
        if "tests" in parts:
            self._test(deadline)
        for tool, stage in sanitizers.items():
            result = stage.finish(deadline)
            log = (self.scratch / f"{tool}.log").read_text(errors="replace")
            if "Device not supported" in log:
                result["outcome"] = "skipped: compute-sanitizer does not support this device"
            self.record(tool, result | {"summary": re.findall(r"(?:ERROR|RACECHECK) SUMMARY.*", log)})

    def _start_sanitizers(self) -> dict[str, Stage]:
        if not shutil.which("compute-sanitizer"):
            self.record("sanitizer", {"outcome": "skipped: compute-sanitizer is not on the path"})
            return {}
        cases = "tiny" if self.args.rehearse else "sanitize"
        workload = *PYTEST, "bench", f"--cases={cases}", f"--device={self.device}", "--benchmark-disable"
        sanitizer = "compute-sanitizer", "--error-exitcode", "86", "--report-api-errors", "no", "--tool"
        # Inside one of torch's cached blocks, memcheck would not see a tensor's bounds.
        return {
            tool: self.start(tool, *sanitizer, tool, *workload, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            for tool in ("memcheck", "racecheck")
        }

    def _test(self, deadline: float) -> None:
        junit, workers = self.scratch / "tests.xml", min(8, (os.cpu_count() or 1) // 2)
        options = ["-m", "gpu", "--continue-on-collection-errors", "--tb=short", f"--junitxml={junit}"]
        if workers > 1 and find_spec("xdist"):
            # A kernel that hangs then fails its own test, and a fresh worker takes the rest.
            options += [f"-n{workers}", "-o", "faulthandler_timeout=90"]
            options += ["-o", "faulthandler_exit_on_timeout=true"]
        result = self.start("tests", *PYTEST, self.args.tests, *options, OMP_NUM_THREADS="2").finish(deadline)
        if junit.exists():
            result |= _test_outcomes(junit)
            if result["outcome"] == "failed with status 1" and result["passed"] and not result["failed"]:
                result["outcome"] = "passed"
        self.record("tests", result)

    def measure(self, runs: dict[str, list[str]]) -> None:
        for index, (name, options) in enumerate(runs.items()):
            # The early runs may take more than their share, since they compile kernels for the others.
            now = monotonic()
            deadline = now + (self.deadline - now) * 2 / (len(runs) - index + 1)
            if now >= self.deadline:
                self.record(name, {"outcome": "not started: no time was left"})
                continue
            part = self.scratch / f"{name}.json"
            command = (
                *PYTEST,
                "bench",
                f"--device={self.device}",
                "--seconds=0.1",
                "--tb=short",
                "--benchmark-quiet",
            )
            result = self.start(name, *command, f"--benchmark-json={part}", *options).finish(deadline)
            try:
                self._merge(json.loads(part.read_bytes()))
            except (OSError, ValueError):
                result["outcome"] = f"measured nothing ({result['outcome']})"
            self.record(name, result)

    def _merge(self, part: dict[str, Any]) -> None:
        ours, theirs = self.document["fastpose"], part.pop("fastpose")
        self.document["benchmarks"] += part.pop("benchmarks")
        for key in "failed", "skipped":
            ours[key] = list(dict.fromkeys(ours[key] + theirs[key]))
        self.document |= part

    def record(self, name: str, result: dict[str, Any]) -> None:
        """Saves after every stage, so that a run which is killed leaves what it had."""
        self.stages[name] = result
        log = self.scratch / f"{name}.log"
        if log.exists() and result["outcome"] != "passed":
            print(*log.read_text(errors="replace").splitlines()[-15:], sep="\n")
        print(f"== {name}: {result['outcome']}", flush=True)
        logs = [path for stage in self.stages if (path := self.scratch / f"{stage}.log").exists()]
        files = {
            ".json": compact(self.document),
            ".log": b"".join(
                f"\n== {path.stem}\n".encode() + path.read_bytes()[-1_000_000:] for path in logs
            ),
        }
        for folder in filter(None, (self.args.out, os.environ.get("OUT"))):
            Path(folder).mkdir(parents=True, exist_ok=True)
            for suffix, content in files.items():
                Path(folder, self.stem + suffix).write_bytes(content)


def _test_outcomes(junit: Path) -> dict[str, Any]:
    """A bare machine lacks some extras' libraries. The test files that import them are listed, and fail nothing."""
    outcomes: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": [], "lacking a library": []}
    for test in ElementTree.parse(junit).iter("testcase"):
        name = "::".join(filter(None, (test.get("classname"), test.get("name"))))
        problem = next((child for child in test if child.tag in ("failure", "error")), None)
        if problem is None:
            outcomes["passed" if test.find("skipped") is None else "skipped"] += bool(name)
        elif problem.get("message") == "collection failure" and re.search(
            r"No module named '(?!fastpose|tests|bench)", problem.text or ""
        ):
            outcomes["lacking a library"] += [name] * (name not in outcomes["lacking a library"])
        else:
            outcomes["failed"].append(name)
    return outcomes


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/gpu.sh", description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time the kernels' tuning choices")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=[], help="give these parts all of the time"
    )
    parser.add_argument("--minutes", type=float, default=7.75, help="stop by then (default 7.75)")
    parser.add_argument(
        "--tests", type=os.path.abspath, default=CHECKOUT / "tests", help="a folder or file of tests"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run the same steps on the CPU, at tiny sizes"
    )
    parser.add_argument("--out", type=Path, help="folder for the JSON and the log (default bench/results)")
    args = parser.parse_args()
    args.out = args.out or CHECKOUT / ("build" if args.rehearse else "bench/results")
    return args


def main() -> int:
    args = _arguments()
    parts = set(args.only or PARTS[:3]) | ({"sweep"} if args.sweep else set())
    runs = dict(REHEARSAL if args.rehearse else BENCHMARKS) if "benchmarks" in parts else {}
    if "sweep" in parts:
        cases = REHEARSAL["tiny"] if args.rehearse else ["--cases=sweep"]
        runs |= {f"sweep-{op}": [*cases, "--sweep", "-k", word] for op, word in SWEEPS.items()}
    # Stages must hear interrupts even if a shell started us in the background, and must end when we are ended.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        session = Session(args, Path(scratch), cleanup)
        now = monotonic()
        session.check(parts, now + (session.deadline - now) * (_CHECKS_SHARE if runs else 1))
        session.measure(runs)
    print(f"wrote {args.out / session.stem}.json and .log")
    return int(
        not all(stage["outcome"].startswith(("passed", "skipped")) for stage in session.stages.values())
    )


if __name__ == "__main__":
    sys.exit(main())
