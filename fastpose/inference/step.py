"""What a stream computes for each frame, as a pure function of crops and memory. Exports hold the same modules."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate

SCORE_RADIUS = 0.1  # metres

Named = dict[str, Tensor]


def fold_norms(model: nn.Module) -> None:
    """Moves each batch norm that directly follows a convolution into it. `model` must be in evaluation mode."""
    for layers in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index in range(1, len(layers)):
            convolution, norm = layers[index - 1], layers[index]
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
                layers[index - 1], layers[index] = fuse_conv_bn_eval(convolution, norm), nn.Identity()


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def named_outputs(estimate: Estimate) -> Named:
    if estimate.spread is None:
        return {"offsets": estimate.offsets}
    # The chance that an isotropic Gaussian error of that size lies within the radius.
    reach = math.sqrt(1.5) * SCORE_RADIUS / estimate.spread
    scores = reach.erf() - 2 / math.sqrt(math.pi) * reach * reach.square().neg().exp()
    return {"offsets": estimate.offsets, "scores": scores.clamp(min=1e-6), "uncertainty": estimate.spread}


class Step(nn.Module):
    """(cameras, ...) inputs and memory to (cameras, ...) outputs and the next memory.

    Every tensor of memory has the cameras on its last axis but one, and zeros there start a recording. If the step is
    `timed`, the second axis is time: the outputs' has the frames given and the `lookahead` before them, oldest first.
    """

    timed = True
    lookahead = 0

    def memory(self, inputs: Named) -> Named:
        """The memory at the start, for inputs like these."""
        return {}

    def forward(self, inputs: Named, memory: Named) -> tuple[Named, Named]:
        raise NotImplementedError


class DepthStep(Step):
    """Any number of frames at once. `dtype` is that of the work on single frames, which is nearly all the work:
    the state stays in float32, so that rounding does not build up along a recording."""

    def __init__(self, model: DepthModel, dtype: torch.dtype = torch.float32):
        super().__init__()
        self.model, self.dtype = model, dtype

    def features(self, crops: Tensor) -> Tensor:
        """(cameras, frames, rows, columns) to (cameras, frames, F)."""
        with computing_in(self.dtype, crops.device):
            return self.model.features(crops.flatten(0, 1)).float().unflatten(0, crops.shape[:2])

    def memory(self, inputs: Named) -> Named:
        _, state = self.model.estimate(self.features(inputs["crops"]))
        return {} if state is None else {"state": state.new_zeros(state.shape)}

    def forward(self, inputs: Named, memory: Named) -> tuple[Named, Named]:
        estimate, state = self.model.estimate(self.features(inputs["crops"]), memory.get("state"))
        return named_outputs(estimate), {} if state is None else {"state": state}


class LookaheadStep(DepthStep):
    """One frame at a time for a bidirectional model, which reruns its recurrent layers on a window of recent frames.

    Each window starts from the forward state of the one that ended just before it, as in training, so several runs
    of windows take turns. Before its first frame, the person is taken to have stood still.
    """

    def __init__(self, model: DepthModel, dtype: torch.dtype, window: int, lookahead: int):
        super().__init__(model, dtype)
        # Half the training window measured as accurate as a whole one.
        self.window, self.lookahead = max(window // 2, lookahead + 1), lookahead

    def memory(self, inputs: Named) -> Named:
        features = self.features(inputs["crops"])
        _, state = self.model.estimate(features)
        assert state is not None
        return {
            "states": state.new_zeros(self.window, *state.shape),
            "features": features.new_zeros(self.window, *features[:, 0].shape),
            "started": features.new_zeros(len(features), 1),
        }

    def forward(self, inputs: Named, memory: Named) -> tuple[Named, Named]:
        newest, states, started = (
            self.features(inputs["crops"]).transpose(0, 1),
            memory["states"],
            memory["started"],
        )
        features = torch.cat([torch.where(started > 0, memory["features"][1:], newest), newest])
        estimate, state = self.model.estimate(features.transpose(0, 1), states[0])
        assert state is not None
        recent = Estimate._make(None if part is None else part[:, -1 - self.lookahead :] for part in estimate)
        states = torch.cat([states[1:], state[None]])
        return named_outputs(recent), {
            "states": states,
            "features": features,
            "started": torch.ones_like(started),
        }
