"""Compiles CUDA kernels at run time, through a cache on disk. None of this needs a device."""

import gzip
import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import starmap
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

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

Constant = bool | int | str | torch.dtype | tuple


class Variant(NamedTuple):
    """One instance of `template <class Config> __device__ void function(const Arguments& args)`.

    `Config` holds `threads`, `shared_bytes`, `cluster` and the `constants`: numbers become `static constexpr`
    members, dtypes and strings (C++ type names) member types, and NamedTuples of those nested structs.
    """

    header: str  # below csrc/
    function: str  # in namespace fastpose
    constants: tuple[tuple[str, Constant], ...]
    threads: int  # per block, along x
    shared_bytes: int = 0  # behind shared_memory()
    cluster: int = 1  # blocks per cluster, along x
    resident_blocks: int = 1  # per multiprocessor, which the compiler must leave registers for
    cooperative: bool = False  # all blocks run at once, so they may wait for each other

    @property
    def name(self) -> str:
        """The symbol, as profilers show it."""
        return "fastpose_" + self.function.replace("::", "_")


class Field(NamedTuple):
    """A member of a kernel's argument struct."""

    name: str
    type: str  # of the value, or of what a pointer points to
    pointer: bool
    default: str | None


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
            statement = re.sub(r"\b(const|typename|__restrict__)\b", "", statement)
            members = re.findall(r"(\*?)\s*(\w+)(?: = (-?\d+))?\s*(?:,|$)", statement)
            kind = statement[: re.search(rf"\b{members[0][1]}\b", statement).start()].strip(" \n*")  # type: ignore[union-attr]
            fields += [Field(name, kind, bool(star), default or None) for star, name, default in members]
    return "::".join([*scope, declared[1] + (declared[2] or "")]), tuple(fields)


def _struct(name: str, constants: Iterable[tuple[str, Any]]) -> str:
    def member(name: str, value: Any) -> str:
        if isinstance(value, int):
            return f"static constexpr auto {name} = {str(value).lower()};"
        if hasattr(value, "_asdict"):
            return _struct(name, value._asdict().items())
        return f"using {name} = {C_TYPES.get(value, value)};"

    return "\n".join([f"struct {name} {{", *starmap(member, constants), "};"])


def entry_point(variant: Variant) -> str:
    """The translation unit of a variant."""
    launch = [(name, getattr(variant, name)) for name in ("threads", "shared_bytes", "cluster")]
    cluster = f"__cluster_dims__({variant.cluster}, 1, 1)" if variant.cluster > 1 else ""
    return f"""#include "{variant.header}"
namespace fastpose {{
{_struct("Config", (*launch, *variant.constants))}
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
