"""Benchmarks of fastpose beside its peers. See docs/benchmarks.md."""

import os
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

# Both run times report to their makers from the moment that they are imported. OpenVINO does without a telemetry
# package that it cannot import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

# pytest puts the checkout first on the path. If it is not built, the installed package is the one to time.
if not any(CHECKOUT.glob("fastpose/_cpu_*")):
    sys.path.sort(key=lambda entry: Path(entry).resolve() == CHECKOUT)
