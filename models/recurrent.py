"""Sequence classifiers: a Python loop over an LSTMCell, and torch.nn.GRU."""

import torch
from torch import Tensor, nn

from models.workload import Batch, Recipe

_CLASSES = 10
_SPAN = 10  # Near the length at which checkpointing every span of 200 steps needs least memory.


class Span(nn.Module):
    """Consecutive steps of a cell. As a module, it is a place to put a checkpoint."""

    def forward(
        self, cell: nn.LSTMCell, inputs: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor]:
        for x in inputs:
            h, c = cell(x, (h, c))
        return h, c


class LstmLoop(nn.Module):
    def __init__(self, steps: int, features: int, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(features, width)
        self.spans = nn.ModuleList(Span() for _ in range(0, steps, _SPAN))
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, sequence: Tensor) -> Tensor:
        h = c = sequence.new_zeros(sequence.size(1), self.cell.hidden_size)
        for span, inputs in zip(self.spans, sequence.split(_SPAN), strict=True):
            h, c = span(self.cell, inputs, h, c)
        return self.head(h)


class StackedGru(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(features, width, num_layers=2, dropout=0.1)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, sequence: Tensor) -> Tensor:
        outputs, _ = self.gru(sequence)
        return self.head(outputs.mean(0))


def lstm(tiny: bool) -> Recipe:
    steps, sequences, features, width = (40, 32, 16, 64) if tiny else (200, 256, 64, 256)
    model = LstmLoop(steps, features, width)
    return Recipe(model, lambda: _sequences(steps, sequences, features), blocks=list(model.spans))


def gru(tiny: bool) -> Recipe:
    steps, sequences, features, width = (24, 32, 16, 64) if tiny else (100, 192, 64, 256)
    return Recipe(StackedGru(features, width), lambda: _sequences(steps, sequences, features))


def _sequences(steps: int, count: int, features: int) -> Batch:
    return torch.randn(steps, count, features), torch.randint(_CLASSES, (count,))
