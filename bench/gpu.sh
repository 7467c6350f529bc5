#!/usr/bin/env bash
# Runs the GPU tests, compute-sanitizer and the benchmarks from a bare checkout, with no install and no network, in
# under 8 minutes, and writes bench/results/gpu-<card>.json. --help lists the options.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
exec "${PYTHON:-python3}" -m bench.gpu "$@"
