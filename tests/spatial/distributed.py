"""Run by torchrun: saves the gradients of a batch shared between the processes, and of the whole of it."""

import copy
import sys
from pathlib import Path

import torch
from torch import distributed

import fastpose

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    rank, layer, maps = distributed.get_rank(), fastpose.nn.SpatialModel(2, 9), torch.rand(2, 3, 2, 8, 8)
    whole, shared = copy.deepcopy(layer), torch.nn.parallel.DistributedDataParallel(layer)
    with fastpose.backend("native"):
        for _ in range(2):
            shared(maps[rank]).mean().backward()
            whole(maps.flatten(0, 1)).mean().backward()
    torch.save(
        [[x.grad for x in model.parameters()] for model in (layer, whole)], Path(sys.argv[1], f"{rank}.pt")
    )
    distributed.destroy_process_group()
