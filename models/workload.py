"""A model together with its data, loss and optimizer."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Batch = tuple[Any, ...]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

sgd: MakeOptimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
adamw: MakeOptimizer = partial(torch.optim.AdamW, lr=1e-4)


def classification_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs), labels)


def own_loss(model: nn.Module, *batch: Any) -> Tensor:
    """For a model whose forward returns its loss."""
    return model(*batch)


@dataclass(frozen=True)
class Recipe:
    """What defines a workload, whatever the device."""

    model: nn.Module
    draw_batch: Callable[[], Batch]
    """Draws from the CPU's default generator."""
    loss: Callable[..., Tensor] = classification_loss
    """Called as loss(model, *batch)."""
    optimizer: MakeOptimizer = adamw
    blocks: Sequence[nn.Module] = ()
    """Where one would place torch.utils.checkpoint by hand, in order of execution."""


class Workload:
    """A recipe on a device, ready to train."""

    def __init__(self, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self.model = recipe.model.to(device, dtype).train()
        self.optimizer = recipe.optimizer(self.model.parameters())
        self.blocks = recipe.blocks
        self.device = device
        self._dtype = dtype
        self._recipe = recipe

    def batch(self, seed: int = 0) -> Batch:
        """The batch for a seed. Leaves the generators as they were."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return tuple(self._to_device(part) for part in self._recipe.draw_batch())

    def loss(self, batch: Batch) -> Tensor:
        return self._recipe.loss(self.model, *batch)

    def step(self, batch: Batch) -> Tensor:
        """One optimizer step. Returns the loss; the gradients stay until the next step."""
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def fingerprint(self) -> dict[str, str]:
        """A hash of the bits of each weight, buffer, gradient and generator, by name."""
        tensors = {**self.model.state_dict(), "rng": torch.get_rng_state()}
        if self.device.type != "cpu":
            tensors["device rng"] = torch.get_device_module(self.device).get_rng_state(self.device)
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                tensors[f"{name}.grad"] = parameter.grad
        return {name: digest(tensor) for name, tensor in tensors.items()}

    @contextmanager
    def checkpointed(
        self, count: int | None = None, wrap: Callable[[Any], Any] = lambda run: run, **options: Any
    ) -> Iterator[None]:
        """Runs the first `count` blocks (default: all) under torch.utils.checkpoint.

        The first ones save the most: the last are recomputed while the rest is still held.
        `wrap` is applied to each block's forward method, inside its checkpoint.
        """
        blocks = self.blocks[:count]
        own = [vars(block).get("forward") for block in blocks]  # Such as a compiled one.
        for block in blocks:
            vars(block)["forward"] = partial(_run_checkpointed, wrap(block.forward), options)
        try:
            yield
        finally:
            for block, forward in zip(blocks, own, strict=True):
                del vars(block)["forward"]
                if forward is not None:
                    vars(block)["forward"] = forward

    def _to_device(self, part: Any) -> Any:
        if not isinstance(part, Tensor):
            return part
        return part.to(self.device, self._dtype if part.is_floating_point() else part.dtype)


def digest(tensor: Tensor) -> str:
    """A hash of the tensor's bits, which compares runs without holding a copy."""
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(raw.numpy().data).hexdigest()


def _run_checkpointed(
    forward: Callable[..., Any], options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    # DenseNet hands each layer a list that it goes on appending to.
    frozen = [list(arg) if isinstance(arg, list) else arg for arg in args]
    return checkpoint(forward, *frozen, use_reentrant=False, **options, **kwargs)
