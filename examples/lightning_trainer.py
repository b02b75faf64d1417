"""Trains a convolutional classifier with Lightning, under a memory limit.

python examples/lightning_trainer.py --budget 24MiB
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torch_dtr as dtr


class Classifier(lightning.LightningModule):
    def __init__(self, depth: int = 12, width: int = 16) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, width, 1)]
        for _ in range(depth):
            layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.GELU()]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, 10)]
        self.network = nn.Sequential(*layers, *head)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("validation_loss", self.training_step(batch), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def random_batches(count: int, size: int = 16) -> DataLoader:
    images, labels = torch.randn(count * size, 3, 32, 32), torch.randint(10, (count * size,))
    return DataLoader(TensorDataset(images, labels), batch_size=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="24MiB", help="a size or 'auto'")
    options = parser.parse_args()

    trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
    with dtr.budget(options.budget) as run:  # Added.
        trainer.fit(Classifier(), random_batches(8), random_batches(2))
    print(run.stats)


if __name__ == "__main__":
    main()
