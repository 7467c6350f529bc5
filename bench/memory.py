"""The peak memory of one call, measured alike for every contender."""

import ctypes
import platform
import re
from pathlib import Path

import torch

from bench.case import Case, Runner
from fastpose.runtime import cpu

_PROCESS = Path("/proc/self")
_PR_SET_THP_DISABLE = 41


def peak_bytes(case: Case, runner: Runner) -> int | None:
    """The most that a call adds to what is held between calls, its results included. None if that cannot be seen."""
    if not runner.allocates:
        return None
    return _peak_on_card(case.device, runner) if case.on_gpu else _peak_resident(runner)


def _peak_on_card(device: str, runner: Runner) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with runner.context():
        runner.call()
    return torch.cuda.max_memory_allocated(device) - before


def _peak_resident(runner: Runner) -> int | None:
    """Counts pages, since no allocator's books cover torch, oneDNN, our pool and the other run times at once."""
    if platform.libc_ver()[0] != "glibc" or not (_PROCESS / "clear_refs").exists():
        return None
    libc = ctypes.CDLL(None)
    # Memory that a pool kept from earlier calls would otherwise be free of charge.
    if runner.release:
        runner.release()
    cpu.kernels().Workspace.release_idle()
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # Huge pages would round every buffer up to 2 MiB.
    try:
        libc.malloc_trim(0)
        (_PROCESS / "clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status("VmRSS")
        with runner.context():
            _held = runner.call()
            return max(0, _status("VmHWM") - before)
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", (_PROCESS / "status").read_text())[0])
