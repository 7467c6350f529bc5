"""Builds the CPU kernels once per instruction set.

Each build is a module of its own, so that the linker cannot hand an AVX-512 copy of an inline function to the
code for an older CPU. FASTPOSE_ISAS=avx2,portable limits the builds.
"""

import os
import platform
import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup

ISAS = {"portable": []}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-mavx2", "-mfma"]
    ISAS["avx512"] = [*ISAS["avx2"], "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

# Apple's compiler has no OpenMP run time, so the kernels use one thread there.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# These come last, so that a sanitizer's build can lower the optimisation, which CXXFLAGS cannot.
EXTRA_FLAGS = os.environ.get("FASTPOSE_CXXFLAGS", "").split()


def extension(isa: str) -> Pybind11Extension:
    return Pybind11Extension(
        f"fastpose._cpu_{isa}",
        sorted(glob("csrc/cpu/**/*.cpp", recursive=True)),
        depends=glob("csrc/**/*.h", recursive=True),
        include_dirs=["csrc"],
        define_macros=[("FASTPOSE_MODULE", f"_cpu_{isa}")],
        cxx_std=17,
        extra_compile_args=["-O3", "-fno-wrapv", "-ffp-contract=fast", *OPENMP, *ISAS[isa], *EXTRA_FLAGS],
        extra_link_args=[*OPENMP, *EXTRA_FLAGS],
    )


ParallelCompile().install()
setup(
    packages=[*find_packages(include=["fastpose*"]), "fastpose.csrc.cuda", "fastpose.csrc.math"],
    package_dir={"fastpose.csrc.cuda": "csrc/cuda", "fastpose.csrc.math": "csrc/math"},
    package_data={"fastpose": ["py.typed"], "fastpose.csrc.cuda": ["**/*"], "fastpose.csrc.math": ["*.h"]},
    ext_modules=[extension(isa) for isa in os.environ.get("FASTPOSE_ISAS", ",".join(ISAS)).split(",") if isa],
)
