"""A Lightning module on our GRU, with sequences of different lengths and no packing.

Needs pytorch-lightning. The task is to say whether a sequence's numbers add up to more than zero.
"""

import pytorch_lightning as lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastpose


class SignOfSum(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gru = fastpose.nn.GRU(1, 32, batch_first=True)  # was nn.GRU
        self.head = nn.Linear(32, 1)

    def forward(self, numbers: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        _, last = self.gru(numbers, lengths=lengths)
        return self.head(last[0])[:, 0]

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        numbers, lengths, positive = batch
        return nn.functional.binary_cross_entropy_with_logits(self(numbers, lengths), positive.float())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def sequences(count: int) -> TensorDataset:
    numbers, lengths = torch.randn(count, 20, 1), torch.randint(1, 21, (count,))
    return TensorDataset(numbers, lengths, numbers.cumsum(1)[torch.arange(count), lengths - 1, 0] > 0)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = SignOfSum()
    trainer = lightning.Trainer(max_epochs=2, devices=1, barebones=True)
    trainer.fit(model, DataLoader(sequences(3200), batch_size=64))
    numbers, lengths, positive = sequences(1000).tensors
    print(f"accuracy {((model(numbers, lengths) > 0) == positive).float().mean():.3f}")
