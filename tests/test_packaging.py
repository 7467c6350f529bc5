"""A wheel and an install from a git URL, each used outside the checkout with only the plain dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fastpose.runtime import cpu

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).parents[1]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    child = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def plain_dependencies():
    """The installed distributions that the plain dependencies need, however indirectly."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    pending, found = [(line, "") for line in project["dependencies"]], {}
    while pending:
        line, parent_extra = pending.pop()
        needed = Requirement(line)
        if needed.marker and not needed.marker.evaluate({"extra": parent_extra}):
            continue
        for extra in "", *needed.extras:
            if (needed.name, extra) not in found:
                found[needed.name, extra] = distribution = metadata.distribution(needed.name)
                pending += [(line, extra) for line in distribution.requires or ()]
    return found.values()


def install(requirement, folder, **variables):
    """Into a new environment, where the dependencies are links, since torch alone is gigabytes."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    entries = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in plain_dependencies()
        for file in distribution.files
    }
    for name in entries.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(entries[name])
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, cwd=folder, **variables)
    return site / "fastpose"


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def from_wheel(folder):
    """Built from the source archive, as releases are. The checkout's compiled kernels spare it a second build."""
    source, built = folder / "source", folder / "built"
    for name in run("git", "ls-files", "-z", cwd=CHECKOUT).split("\0")[:-1]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, source / name)
    (built / "fastpose").mkdir(parents=True)
    for extension in CHECKOUT.glob("fastpose/_cpu_*"):
        shutil.copy(extension, built / "fastpose")
    (folder / "build.cfg").write_text(f"[build]\nbuild_lib = {built}\n")
    settings = {
        "DIST_EXTRA_CONFIG": str(folder / "build.cfg"),
        "FASTPOSE_ISAS": ",".join(cpu.instruction_sets()),
    }
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source, **settings)
    shutil.unpack_archive(next(source.glob("dist/*.tar.gz")), folder / "archive")
    assert files_under(next(folder.glob("archive/*/csrc"))) == files_under(source / "csrc")
    return install(next(source.glob("dist/*.whl")), folder / "environment")


def from_git_url(folder):
    """Compiled from nothing, in pip's isolated environment. One instruction set shows as much as three."""
    return install(f"git+{CHECKOUT.as_uri()}", folder / "environment", FASTPOSE_ISAS=cpu.instruction_set())


@pytest.mark.parametrize("installed", [from_wheel, from_git_url])
def test_install_holds_the_cuda_sources_and_runs_the_demo(installed, tmp_path):
    package, programs = installed(tmp_path), tmp_path / "environment" / "bin"
    for part in "cuda", "math":
        assert files_under(package / "csrc" / part) == files_under(CHECKOUT / "csrc" / part) != set()
    assert (package / "py.typed").exists()

    probe = "import importlib.util as u, fastpose.runtime.nvrtc as n; print(n.SOURCES, u.find_spec('pytest'))"
    assert run(programs / "python", "-c", probe, cwd=tmp_path).strip() == f"{package / 'csrc'} None"
    assert "CPU SIMD scan" in run(programs / "fastpose", "info", cwd=tmp_path)
    assert " mm" in run(programs / "fastpose", "demo", "--quick", "--out", "demo", cwd=tmp_path)
    assert any((tmp_path / "demo").rglob("*.png"))
