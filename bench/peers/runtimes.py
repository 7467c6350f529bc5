"""A stock torch model in ONNX Runtime and OpenVINO: fixed shapes, float32, and as many threads as torch has."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bench.case import FROZEN, Contender, Runner, UnavailableError, peer

LEAGUE = "ONNX Runtime or OpenVINO"


def contenders(
    workload: Callable[[], tuple[nn.Module, Tensor]], league: str = LEAGUE, rival: str = FROZEN
) -> Iterator[Contender]:
    """Both run times, on the first output of the model that `workload` returns with its input."""
    exported = cache(lambda: _export(*workload()))
    yield peer("ONNX Runtime", lambda: _onnx_runtime(_library("onnxruntime"), *exported()), league, rival)
    yield peer("OpenVINO", lambda: _openvino(_library("openvino"), *exported()), league, rival)


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed") from None


def _export(model: nn.Module, input: Tensor) -> tuple[bytes, Tensor]:
    _library("onnx")
    file: Any = io.BytesIO()
    # The TorchScript exporter takes milliseconds, and writes the LSTM, GRU and RNN nodes that both run times fuse.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (input,), file, input_names=["input"], output_names=["output"], dynamo=False
        )
    return file.getvalue(), input


def _onnx_runtime(onnxruntime: ModuleType, model: bytes, input: Tensor) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed, shrink = {"input": input.numpy()}, onnxruntime.RunOptions()
    shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return Runner(
        lambda: session.run(["output"], feed), release=lambda: session.run(["output"], feed, shrink)
    )


def _openvino(openvino: ModuleType, model: bytes, input: Tensor) -> Runner:
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request, feed = compiled.create_infer_request(), [input.numpy()]
    # It reserves a fixed shape's buffers when it compiles, and never returns them.
    return Runner(lambda: (request.infer(feed, share_inputs=True, share_outputs=True)[0],), allocates=False)
