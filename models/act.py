"""Adaptive computation time on the parity task (Graves, 2016): the data decides the depth."""

import torch
from torch import Tensor, nn

from models.workload import Batch, Recipe, own_loss

_HALTING_THRESHOLD = 0.99
_PONDER_PENALTY = 1e-3


class PonderingRnn(nn.Module):
    def __init__(self, bits: int, width: int, max_steps: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(bits + 1, width)
        self.halt = nn.Linear(width, 1)
        self.head = nn.Linear(width, 1)
        self.max_steps = max_steps
        nn.init.constant_(self.halt.bias, -2.5)  # Ponders for about 13 steps at first.

    def forward(self, bits: Tensor, parity: Tensor) -> Tensor:
        state = bits.new_zeros(len(bits), self.cell.hidden_size)
        mean_state = torch.zeros_like(state)
        spent, ponder = bits.new_zeros(2, len(bits), 1)
        running = torch.ones_like(spent, dtype=torch.bool)
        for step in range(self.max_steps):
            flagged = nn.functional.pad(bits, (0, 1), value=float(step == 0))
            state = self.cell(flagged, state)
            halting = self.halt(state).sigmoid()
            goes_on = running & (spent + halting < _HALTING_THRESHOLD) & (step + 1 < self.max_steps)
            remainder = (1 - spent) * (running & ~goes_on)
            weight = halting * goes_on + remainder
            mean_state = mean_state + weight * state
            ponder = ponder + running + remainder
            spent, running = spent + weight, goes_on
            if not running.any():
                break
        error = nn.functional.binary_cross_entropy_with_logits(self.head(mean_state), parity)
        return error + _PONDER_PENALTY * ponder.mean()


def act(tiny: bool) -> Recipe:
    samples, bits, width = (128, 16, 64) if tiny else (4096, 64, 256)

    def draw_batch() -> Batch:
        signs = torch.randint(-1, 2, (samples, bits))
        return signs.float(), ((signs == 1).sum(1, keepdim=True) % 2).float()

    return Recipe(PonderingRnn(bits, width, max_steps=20), draw_batch, own_loss)
