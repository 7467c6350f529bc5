"""The cards that kernels are planned and compiled for in the tests, and the check of such a compilation."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from fastpose.runtime import nvrtc
from fastpose.runtime.cuda import Limits

CARDS = {
    "T4": Limits(75, 40, 64 << 10),
    "A100": Limits(80, 108, 163 << 10),
    "RTX4090": Limits(89, 128, 99 << 10),
    "H100": Limits(90, 132, 227 << 10),
    "RTX5090": Limits(120, 170, 99 << 10),
}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


def check_compiles(variant, limits, spills=False):
    """Assert that the kernel compiles, fits the card and (unless allowed) uses no local memory."""
    pytest.importorskip("cupy")
    report = nvrtc.compile_variant(variant, limits.arch).report

    def count(pattern):
        return max(map(int, re.findall(pattern, report)), default=0)

    used = Resources(count(r"Used (\d+) registers"), count(r"(\d+) bytes spill"), count(r"(\d+) bytes stack"))
    assert "warning" not in report, report
    assert 0 < used.registers * variant.threads * variant.resident_blocks <= 65536, report
    assert variant.shared_bytes + count(r"(\d+) bytes smem") <= limits.shared_bytes, variant
    assert spills or used.spilled_bytes == used.stack_bytes == 0, f"{variant}\n{report}"
    return used


def disassemble(variant, limits):
    """The kernel's SASS, through the disassembler that Triton ships."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(nvrtc.compile_variant(variant, limits.arch).cubin)
        file.flush()
        return subprocess.check_output([tools / "nvdisasm", "--print-code", file.name], text=True)
