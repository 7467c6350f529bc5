"""A contender's whole call, the backward pass included, as one CUDA-graph replay."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bench.case import Contender, Runner
from fastpose.runtime.graph import without_collection


def captured(contender: Contender) -> Contender:
    """The same contender in a graph. Its league and its rival are those in graphs too."""
    name, league, rival = (
        label and f"{label} in a graph" for label in (contender.name, contender.league, contender.rival)
    )
    return Contender(name, partial(_capture, contender), contender.role, league, rival)


def _capture(contender: Contender) -> Runner:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # Autograd runs a leaf's gradient on the stream that first used it, so nothing may run on the default one.
    with torch.cuda.stream(stream):
        runner = contender.build()
        for _ in range(3):
            with runner.context():
                runner.call()
    torch.cuda.synchronize()
    with without_collection(), torch.cuda.graph(graph, stream=stream), runner.context():
        outputs = runner.call()

    def replay(owner_of_the_inputs: Runner = runner) -> Sequence[Any]:
        graph.replay()
        return outputs

    return Runner(replay, allocates=False, kernel=runner.kernel)
