"""A run as an ONNX file of standard operators, with its state as inputs and outputs."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastpose
from fastpose.inference.estimator import depth_step, folded_model
from fastpose.inference.run import Run, holds_image_model
from fastpose.inference.step import DepthStep, LookaheadStep, Step
from fastpose.runtime.atomic import atomic
from fastpose.runtime.extras import require

FORMAT, VERSION, METADATA_KEY, OPSET = "fastpose-export", 1, "fastpose", 18
_FOLDED_NUMBERS = 1 << 21  # enough for a recurrent layer's weights, which some run times need as constants

_DEPTH_STEPS = {
    "preprocessing": [
        "Take depth in whole millimetres. Set holes and all that is not the person to 0: what lies outside region, and"
        " what the empty scene shows.",
        "The person is the non-zero pixels within crop.reach metres of their median depth. Their mean column, row and"
        " depth (u, v, and z in metres) give the centre ((u - cx) z / fx, (v - cy) z / fy, z).",
        "If they cover under crop.min_area square metres (count z^2 / (fx fy)), nobody is there: skip the frame and"
        " keep the state. Over crop.max_area, the room is still in the frame.",
        "Lay a grid of crop.shape (rows, columns) cells over a box of crop.size (height, width) metres at depth z,"
        " centred on (u, v). It runs right to left if the camera is mirrored. Widen cells under a pixel to one pixel.",
        "In each cell, average by area the non-zero depths d within crop.reach of z. The cell is"
        " 1 + (z - d) / crop.reach, or 0 if they cover no more than 0.24 of it.",
    ],
    "postprocessing": [
        "A joint is p = centre + offsets, with the offsets' x negated if the camera is mirrored. Then multiply p's x"
        " and y by p's z / z. That is metres right, down and forward of the camera; camera.axes names the run's axes.",
    ],
}
_IMAGE_STEPS = {
    "preprocessing": [
        "Take the person's tight box enlarged 1.2 times, or else the whole picture, and widen it about its centre to"
        " the proportions of crop.shape (rows, columns). One crop pixel then spans s pixels of the picture.",
        "Resample it to crop.shape: bilinear, with anti-aliasing where it shrinks, repeating the picture's edge pixels."
        " Crops are RGB, channels first, from 0 to 1, with no further normalisation.",
        "If there is a torso input, it is x, y of the torso's middle in crop pixels, or NaN if that is unknown.",
    ],
    "postprocessing": [
        "Points are x, y in crop pixels, with whole numbers at pixel centres. In the picture, a joint is the box's"
        " centre + s (point - ((columns - 1) / 2, (rows - 1) / 2)).",
    ],
}


class _Graph(NamedTuple):
    step: Step
    shapes: Mapping[str, tuple[int, ...]]  # of one camera's inputs
    free: tuple[str, ...]  # the inputs' leading axes that may have any length: cameras, and then frames
    description: dict[str, Any]


class _Positional(nn.Module):
    """A step with its tensors in a row, as ONNX has them."""

    def __init__(self, step: Step, inputs: list[str], memory: list[str]):
        super().__init__()
        self.step, self.inputs, self.memory = step, inputs, memory

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        named = dict(zip(self.inputs + self.memory, tensors, strict=True))
        outputs, memory = self.step(
            *[{name: named[name] for name in names} for names in (self.inputs, self.memory)]
        )
        return *outputs.values(), *[memory[name] for name in self.memory]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own workings, none of which a user can act on."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _serialised(graph: _Graph) -> bytes:
    step, free = graph.step.eval(), dict(enumerate(map(torch.export.Dim, graph.free)))
    sizes = (2, 3)[: len(free)]  # The exporter would take a size of 1 to be fixed.
    inputs = {
        name: torch.zeros(*sizes, *(1, *shape)[len(free) :], dtype=torch.float32, device="cpu")
        for name, shape in graph.shapes.items()
    }
    memory = step.memory(inputs)
    program = torch.onnx.export(
        _Positional(step, list(inputs), list(memory)).eval(),
        ([*inputs.values(), *memory.values()],),
        dynamo=True,
        opset_version=OPSET,
        input_names=[*inputs, *memory],
        output_names=[*step(inputs, memory)[0], *[f"next_{name}" for name in memory]],
        dynamic_shapes=([free] * len(inputs) + [{kept.ndim - 2: free[0]} for kept in memory.values()],),
        optimize=False,
        verbose=False,
    )
    assert program is not None
    limits = {"input_size_limit": _FOLDED_NUMBERS, "output_size_limit": _FOLDED_NUMBERS}
    require("onnxscript.optimizer", "onnx").optimize(program.model, **limits)
    # The exporter notes each node's source line, with the paths of this machine.
    require("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    header = {"format": FORMAT, "version": VERSION, "written_by": f"fastpose {fastpose.__version__}"}
    calling = {"state": list(memory), "lookahead": step.lookahead}
    program.model.metadata_props[METADATA_KEY] = json.dumps({**header, **calling, **graph.description})
    return program.model_proto.SerializeToString()


def _depth_graph(run: Run, lookahead: int | None, clips: bool) -> _Graph:
    model = folded_model(run)
    step = DepthStep(model) if clips else depth_step(model, torch.float32, run.window, lookahead)
    description = {
        "model": run.architecture.name,
        "skeleton": run.skeleton.to_dict(),
        "bidirectional": model.bidirectional,
        "window": run.window,
        "fps": run.fps,
        "camera": run.camera.to_dict(),
        "region": run.region and run.region.to_dict(),
        "trained_with_background": run.background is not None,
        "crop": run.crop.to_dict(),
    }
    free: tuple[str, ...] = ("cameras",) if isinstance(step, LookaheadStep) else ("cameras", "frames")
    # With free sizes, a forest's unrolled descent takes half a minute to trace, and it gains nothing from batches.
    free = () if run.architecture.name == "forest" else free
    return _Graph(step, {"crops": (1, *run.crop.shape)}, free, description | _DEPTH_STEPS)


def _image_graph(folder: str | PathLike[str]) -> _Graph:
    from fastpose.inference.images.estimator import folded_network
    from fastpose.inference.images.run import ImageRun
    from fastpose.inference.images.stream import ImageStep, input_shapes

    run = ImageRun.read(folder)
    network = folded_network(run)
    description = {
        "model": run.architecture.name,
        "skeleton": run.skeleton.to_dict(),
        "trained_on_boxes": run.boxes == "labels",
        "crop": {"shape": run.architecture.shape},
    }
    return _Graph(ImageStep(network), input_shapes(network), ("cameras",), description | _IMAGE_STEPS)


def export(
    run: str | PathLike[str], out: str | PathLike[str], *, lookahead: int | None = None, clips: bool = False
) -> None:
    """Write the run in the folder `run` to the ONNX file `out`, in float32.

    The file computes what a stream does between cropping and decoding. For a bidirectional model that fixes the
    `lookahead`; with `clips` the file instead takes whole windows of frames, as in training.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"{path}: an export's name must end in .onnx")
    if path.is_dir():
        raise IsADirectoryError(f"{path}: is a folder")
    if clips and lookahead is not None:
        raise ValueError("give either clips or lookahead: a clip is seen whole")
    if (images := holds_image_model(run)) and (clips or lookahead):
        raise ValueError(f"{run}: its model takes each image alone, so clips and lookahead do not apply")
    require("onnxscript", "onnx")
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        fastpose.backend("auto"),
        _quietly(),
    ):
        contents = _serialised(_image_graph(run) if images else _depth_graph(Run.read(run), lookahead, clips))
    with atomic(path) as draft:
        draft.write_bytes(contents)
