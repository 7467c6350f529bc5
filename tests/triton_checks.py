"""Checks of Triton kernels that need no GPU: compiling for each architecture, and the interpreter."""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from os import environ
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from fastpose.runtime.triton import INTERPRETED

triton = pytest.importorskip("triton")

# The most shared memory that one block can have, in bytes.
SHARED_MEMORY = {80: 166912, 89: 101376, 90: 232448, 120: 101376}
ARCHITECTURES = tuple(SHARED_MEMORY)

# Parametrise a test's device over this: a real card, or the CPU in the process that run_interpreted starts.
DEVICES = [
    pytest.param("cpu", id="interpreter") if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)
]


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    cubin: bytes

    def sass(self):
        return _cuobjdump("--dump-sass", self.cubin)


def _cuobjdump(option, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def _report(kernel):
    usage = dict(re.findall(r"(\w+):(\d+)", _cuobjdump("--dump-resource-usage", kernel.asm["cubin"])))
    spilled = int(usage["STACK"]) + int(usage["LOCAL"])
    return Compiled(kernel.name, int(usage["REG"]), spilled, kernel.metadata.shared, kernel.asm["cubin"])


@contextmanager
def compiled_for(architecture):
    """Inside, each Triton launch is compiled for sm_<architecture> instead of being run.

    Call the real launch code on CPU or meta tensors, so that arguments are specialised as on a card. Yields a
    list that receives one Compiled for each distinct variant.
    """
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    run, seen, reports = triton.JITFunction.run, set(), []

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            reports.append(_report(kernel))

    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield reports


def assert_fit(kernels, architecture):
    """Something was compiled, and it all fits the card's shared memory with no register spilled."""
    assert kernels
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[architecture], f"{kernel.name}: {kernel.shared} bytes shared"
        assert kernel.spilled == 0, f"{kernel.name}: {kernel.spilled} bytes spilled"


def run_interpreted(*files):
    """Run the tests of `files` that are parametrised over DEVICES, in one process under Triton's interpreter.

    The interpreter computes bf16 wrongly and ignores the precision of tl.dot.
    """
    pytest.importorskip("triton", minversion="3.8", reason="older interpreters fail beside NumPy 2.4")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "interpreter and not _interpreter",
    ]
    child = subprocess.run(
        [*command, *map(str, files)], env={**environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr
