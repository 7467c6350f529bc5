# Every target does its own set-up, in .venv. It needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --no-compile
SOURCES := setup.py $(shell find csrc/cpu csrc/math -type f)
# The compiler has an environment of its own, so that it can work while pip fetches torch.
BUILD := build/tools/bin/python setup.py --quiet build_ext
# One CUDA version is enough for the tests, and only Linux has any.
EXTRAS = $(shell $(PYTHON) -c 'import sys, tomllib; \
	extras = set(tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]); \
	print(*sorted(extras - {"cu12", sys.platform != "linux" and "cu13"}), sep=",")')
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest
# AddressSanitizer does not see the masked loads and stores of the wider builds, and sees all of this one's.
SANITIZED ?= portable

.PHONY: demo test bench lint sanitize packaging setup

demo:
	@$(MAKE) --no-print-directory -j2 .venv/plain build/kernels
	$(BIN)/fastpose demo

test: setup
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal --benchmark-disable

bench: setup
	$(BIN)/python -m pytest bench --benchmark-json build/cpu.json
	$(BIN)/python -m bench.report build/cpu.json --out build/report

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

sanitize: setup
	FASTPOSE_ISAS=$(SANITIZED) FASTPOSE_CXXFLAGS='-Og -fsanitize=address' \
		$(BUILD) --build-lib build/asan --build-temp build/asan/objects
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 $(PYTEST) -p tests.sanitizer --capture=sys

packaging: setup
	$(PYTEST) tests/test_packaging.py -m packaging

setup:
	@$(MAKE) --no-print-directory --silent -j2 .venv/complete build/kernels

$(BIN)/python:
	$(PYTHON) -m venv .venv

# These two link the checkout into .venv without compiling; build/kernels compiles, and again after each edit.
.venv/plain: pyproject.toml | $(BIN)/python
	@echo "Installing the dependencies into .venv"
	FASTPOSE_ISAS= $(BIN)/python $(INSTALL) --editable .
	@touch $@

.venv/complete: pyproject.toml | $(BIN)/python
	@echo "Installing the dependencies and extras into .venv"
	FASTPOSE_ISAS= $(BIN)/python $(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@ .venv/plain

build/tools/ready:
	$(PYTHON) -m venv build/tools
	build/tools/bin/python $(INSTALL) --upgrade setuptools pybind11
	@touch $@

build/kernels: $(SOURCES) build/tools/ready
	@echo "Compiling the CPU kernels"
	$(BUILD) --inplace
	@touch $@
