"""A plain training loop, run on torch's LSTM and then on ours. One line differs."""

import time

import torch
from torch import nn

import fastpose


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, 64, num_layers=2, bidirectional=True)
        self.head = nn.Linear(128, 1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(noisy)[0])


def train(swap: bool) -> tuple[float, float]:
    torch.manual_seed(0)
    model = Denoiser()
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    if swap:
        fastpose.convert(model)  # The one line. The optimiser above stays valid.

    start = time.perf_counter()
    for _ in range(40):
        clean = torch.sin(torch.arange(100).view(100, 1, 1) / 5 + 6.3 * torch.rand(8, 1))
        loss = nn.functional.mse_loss(model(clean + 0.3 * torch.randn_like(clean)), clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return loss.item(), time.perf_counter() - start


if __name__ == "__main__":
    for name, swap in [("torch", False), ("fastpose", True)]:
        loss, seconds = train(swap)
        print(f"{name:9} loss {loss:.5f} after {seconds:.2f} s")
