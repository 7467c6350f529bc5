"""The device and precision that a user asks for."""

import torch

PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
}


def choose_device(device: torch.device | str | None) -> torch.device:
    """By default the GPU, if there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"device must be like cpu, cuda or cuda:1, got {device!r}") from None
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if chosen.type != "cpu" else None
    )
    found = (
        accelerator
        and accelerator.type == chosen.type
        and (chosen.index or 0) < torch.accelerator.device_count()
    )
    if chosen.type != "cpu" and not found:
        raise ValueError(f"this machine has no device {chosen}")
    return chosen


def choose_precision(precision: str | torch.dtype | None) -> torch.dtype:
    dtype = precision if isinstance(precision, torch.dtype) else PRECISIONS.get(precision or "float32")
    if dtype is None or dtype not in PRECISIONS.values():
        raise ValueError(f'precision must be "float32" or "bfloat16", got {precision!r}')
    return dtype
