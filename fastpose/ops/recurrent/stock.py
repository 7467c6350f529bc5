"""Torch's own fused recurrent op, for the calls that no kernel of ours takes."""

import torch

from fastpose.ops.recurrent.scan import Outputs, Scan, Stack


def supports(scan: Scan, stack: Stack, keep_cells: bool) -> bool:
    weights = stack.weights[0]
    padded_with_lengths = scan.lengths is not None and scan.offsets is None
    beyond_torch = keep_cells or padded_with_lengths or scan.reset is not None or weights.ch is not None
    return (
        not beyond_torch and weights.ih is not None and (weights.bias_ih is None) == (weights.bias_hh is None)
    )


def run(scan: Scan, stack: Stack, dropout: float) -> Outputs:
    x, (h, c), weights, _ = stack
    x = x.to(scan.dtype)
    entries, is_lstm = len(weights), scan.cell == "lstm"
    h = x.new_zeros(entries, scan.batch, scan.outputs) if h is None else h
    c = x.new_zeros(entries, scan.batch, scan.hidden) if c is None and is_lstm else c
    # cuDNN refuses a backward pass unless it was told of training, which without dropout changes nothing else.
    train = bool(dropout) or (not x.is_cpu and (torch.is_grad_enabled() or torch.jit.is_tracing()))
    arguments = (
        (h, c) if is_lstm else h,
        [tensor for direction in weights for tensor in direction if tensor is not None],
        weights[0].bias_ih is not None,
        entries // scan.directions,
        dropout,
        train,
        scan.directions == 2,
    )
    op = getattr(torch, scan.cell)
    if scan.offsets is None:
        y, *final = op(x.view(scan.steps, scan.batch, -1), *arguments, False)
        y = y.flatten(0, 1)
    else:
        y, *final = op(x, scan.offsets.cpu().diff(append=torch.tensor([len(x)], device="cpu")), *arguments)
    return Outputs(
        y.to(scan.dtype), final[0].to(scan.dtype), final[1].to(scan.dtype) if is_lstm else None, None
    )
