"""The accuracy that every kernel must meet, derived from stock torch's own error."""

import torch


def assert_as_accurate(ours, stock, exact, name=""):
    """Against float64, our largest error is at most twice torch's plus 1e-6 of the largest value."""
    assert ours.shape == exact.shape, name
    if exact.numel() == 0:
        return
    exact = exact.detach().cpu()
    error, stock_error = ((tensor.detach().cpu().double() - exact).abs().max() for tensor in (ours, stock))
    floor = 1e-13 if ours.dtype == torch.float64 else 1e-6
    allowed = 2 * stock_error + floor * exact.abs().max()
    assert error <= allowed, f"{name}: error {error:.3g}, torch's {stock_error:.3g}, allowed {allowed:.3g}"
