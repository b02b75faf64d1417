"""A model on the card, and the step that every method of the race runs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


class Training:
    def __init__(
        self, model: nn.Module, blocks: Iterable[nn.Module], loss: Callable[[int], Tensor]
    ) -> None:
        """`blocks` are where a user would checkpoint. `loss` takes the index of the step."""
        self.model = model.train()
        self.blocks = list(blocks)
        self.loss = loss
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values(), lr=1e-5, fused=True)

    def step(self, index: int) -> Tensor:
        """Returns the loss, and leaves no gradients behind."""
        loss = self.loss(index)
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights.values(), max_norm=1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
