"""Compiles CUDA kernels at run time, through a cache on disk. None of this needs a device."""

import gzip
import hashlib
import os
import re
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from fastpose.runtime.extras import require

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

C_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}

Constant = bool | int | str | torch.dtype


class Variant(NamedTuple):
    """One instance of `template <class Config> __device__ void function(const Arguments& args)`.

    `Config` holds `threads`, `shared_bytes`, `cluster` and the `constants`: numbers become `static constexpr`
    members, while dtypes and strings (C++ type names) become member types.
    """

    header: str  # below csrc/
    function: str  # in namespace fastpose
    constants: tuple[tuple[str, Constant], ...]
    threads: int  # per block, along x
    shared_bytes: int = 0  # behind shared_memory()
    cluster: int = 1  # blocks per cluster, along x
    resident_blocks: int = 1  # per multiprocessor, which the compiler must leave registers for

    @property
    def name(self) -> str:
        """The symbol, as profilers show it."""
        return "fastpose_" + self.function.replace("::", "_")


class Field(NamedTuple):
    """A member of a kernel's argument struct."""

    name: str
    type: str  # of the value, or of what a pointer points to
    pointer: bool


class Binary(NamedTuple):
    cubin: bytes
    report: str  # the assembler's count of registers and spills


class CompileError(RuntimeError):
    """NVRTC rejected a kernel."""


def cupy_cuda() -> ModuleType:
    return require("cupy.cuda", "cu" + (torch.version.cuda or "13").split(".")[0])


@cache
def sources(header: str) -> dict[str, str]:
    """The text of a header and of every header that it includes."""
    found, pending = {}, [header]
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = (SOURCES / name).read_text(encoding="utf-8")
            pending += re.findall(r'^#include "(.+?)"', found[name], re.MULTILINE)
    return found


@cache
def arguments(header: str, function: str) -> tuple[str, tuple[Field, ...]]:
    """The name and members of a kernel's argument struct, read from its source so that the two cannot drift.

    It holds only pointers, `int`, `long long`, `float` and `double`, and may be a template over Config.
    """
    text = re.sub(r"//.*", "", "\n".join(sources(header).values()))
    *scope, bare = function.split("::")
    declared = re.search(rf"\bvoid {bare}\(const (\w+)(<Config>)?& \w+\)", text)
    body = declared and re.search(rf"\bstruct {declared[1]} {{(.*?)}};", text, re.DOTALL)
    if not (declared and body):
        raise CompileError(f"{header} declares no kernel {function} with a struct of arguments")
    fields = []
    for statement in body[1].split(";"):
        if statement.strip() and not statement.strip().startswith("using "):
            first, *others = re.sub(r"\b(const|typename|__restrict__)\b", "", statement).split(",")
            member = re.fullmatch(r"\s*(.+?)([\s*]+)(\w+)\s*", first)
            assert member, statement
            fields.append(Field(member[3], member[1], "*" in member[2]))
            fields += [Field(other.strip(" \n*"), member[1], "*" in other) for other in others]
    return "::".join([*scope, declared[1] + (declared[2] or "")]), tuple(fields)


def entry_point(variant: Variant) -> str:
    """The translation unit of a variant."""
    launch = [(name, getattr(variant, name)) for name in ("threads", "shared_bytes", "cluster")]
    members = "\n".join(
        f"  static constexpr auto {name} = {str(value).lower()};"
        if isinstance(value, int)
        else f"  using {name} = {value if isinstance(value, str) else C_TYPES[value]};"
        for name, value in (*launch, *variant.constants)
    )
    cluster = f"__cluster_dims__({variant.cluster}, 1, 1)" if variant.cluster > 1 else ""
    return f"""#include "{variant.header}"
namespace fastpose {{
struct Config {{
{members}
}};
using KernelArguments = {arguments(variant.header, variant.function)[0]};
extern "C" __global__ void __launch_bounds__({variant.threads}, {variant.resident_blocks}) {cluster}
{variant.name}(const __grid_constant__ KernelArguments args) {{ {variant.function}<Config>(args); }}
}}
"""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTPOSE_CACHE") or Path(home, "fastpose"), "cuda-1")


def read_cache(name: str) -> bytes | None:
    """A cached file, or None if it is absent or fails gzip's checksum."""
    try:
        return gzip.decompress((cache_folder() / name).read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None


def write_cache(name: str, content: bytes) -> None:
    """Store a file atomically, since processes may compile at once. A read-only cache only costs time."""
    with suppress(OSError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(gzip.compress(content, 1))
        os.replace(file.name, folder / name)


def _options(arch: int) -> list[str]:
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v", "--generate-line-info"]
    # NVRTC's own cache would return a kernel without its report.
    return [*options, "--no-cache"] if cupy_cuda().nvrtc.getVersion() >= (12, 9) else options


def fingerprint(variant: Variant, arch: int) -> str:
    """Changes with anything that changes the machine code."""
    version = cupy_cuda().nvrtc.getVersion()
    return digest(entry_point(variant), sources(variant.header), _options(arch), version)


def compile_variant(variant: Variant, arch: int) -> Binary:
    """Machine code for compute capability `arch` (90 for 9.0)."""
    name = f"{variant.name}-{fingerprint(variant, arch)}.gz"
    stored = read_cache(name)
    if stored is None:
        binary = _run_nvrtc(variant, arch)
        write_cache(name, binary.report.encode() + b"\0" + binary.cubin)
        return binary
    report, _, cubin = stored.partition(b"\0")
    return Binary(cubin, report.decode())


def _run_nvrtc(variant: Variant, arch: int) -> Binary:
    nvrtc = cupy_cuda().nvrtc
    program = nvrtc.createProgram(entry_point(variant), f"{variant.name}.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_options(arch), f"--include-path={SOURCES}"])
        # Some CuPy releases take the image for a C string and drop its last byte, a zero.
        return Binary(nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program).replace("\0", ""))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program).strip()
        raise CompileError(f"{variant.function} does not compile for sm_{arch}: {log or error}") from error
    finally:
        nvrtc.destroyProgram(program)
