"""Compilation, its cache, and the once-only check of new kernels."""

import subprocess
import sys

import pytest
import torch

import fastpose
from fastpose.runtime import cuda, nvrtc
from tests.emulator.cards import CARDS, check_compiles, disassemble
from tests.runtime.probes import reverse


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTPOSE_CACHE", str(tmp_path / "a cache"))
    return nvrtc.cache_folder()


@pytest.fixture
def project(tmp_path, monkeypatch, cache):
    """A kernel whose value comes from an included header."""
    pytest.importorskip("cupy")
    folder = tmp_path / "sources, é"
    folder.mkdir()
    (folder / "value.h").write_text("constexpr int value = 1;")
    (folder / "fill.h").write_text(
        '#include "value.h"\nnamespace fastpose { struct Fill { int* y; };\n'
        "template <class> __device__ void fill(const Fill& args) { *args.y = value; } }"
    )
    monkeypatch.setattr(nvrtc, "SOURCES", folder)
    yield folder, nvrtc.Variant("fill.h", "fill", (), 32)
    nvrtc.sources.cache_clear()


@pytest.mark.parametrize("card", CARDS)
def test_compiles_for_every_card(card):
    check_compiles(reverse(torch.bfloat16), CARDS[card])
    assert "BAR.SYNC" in disassemble(reverse(torch.bfloat16), CARDS[card])


def test_cache_serves_later_calls_and_sees_included_headers(project, monkeypatch):
    folder, variant = project
    first = nvrtc.compile_variant(variant, 90)
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "_run_nvrtc", None)
        assert nvrtc.compile_variant(variant, 90) == first
    (folder / "value.h").write_text("constexpr int value = 2;")
    nvrtc.sources.cache_clear()
    assert nvrtc.compile_variant(variant, 90).cubin != first.cubin


@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_cache_file_is_compiled_again(project, cache, kept):
    first = nvrtc.compile_variant(project[1], 90)
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert nvrtc.compile_variant(project[1], 90).cubin == first.cubin


def test_an_unwritable_cache_is_no_error(project, cache):
    cache.parent.write_text("a file where the folder should be")
    assert nvrtc.compile_variant(project[1], 90).cubin.startswith(b"\x7fELF")


def test_a_compile_error_carries_the_log(project):
    (project[0] / "value.h").write_text("")
    with pytest.raises(nvrtc.CompileError, match='"value" is undefined'):
        nvrtc.compile_variant(project[1], 90)


def test_missing_cupy_warns_once_and_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    monkeypatch.setattr(cuda, "_cards", {})
    with pytest.warns(RuntimeWarning, match=r'pip install "\.\[cu1\d\]"') as caught:
        reasons = {cuda.refusal(torch.device("cuda:0")) for _ in range(2)}
    assert len(caught) == len(reasons) == 1
    with fastpose.backend("native"), pytest.raises(RuntimeError, match="CuPy"):
        cuda.card(torch.device("cuda:1"))


def test_importing_the_run_time_leaves_cuda_alone():
    code = "import sys, torch, fastpose.runtime.cuda\n"
    code += "sys.exit('cupy' in sys.modules or torch.cuda.is_initialized())"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=nvrtc.SOURCES.parent)
