"""Lets the results of a custom operator be evicted and recomputed.

python examples/custom_operator.py
"""

from typing import Any

import torch
from torch import Tensor

import torch_dtr as dtr


@torch.library.custom_op("example::noisy_sine", mutates_args=())
def noisy_sine(x: Tensor, scale: float) -> Tensor:
    return torch.randn_like(x).mul_(scale).add_(x.sin())


def save_input(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return gradient * ctx.saved_tensors[0].cos(), None


noisy_sine.register_autograd(backward, setup_context=save_input)
dtr.allow_replay(noisy_sine)  # Without this, all of its results stay in memory.


def gradient_of_chain() -> Tensor:
    """Saves 32 tensors of 1 MiB for backward."""
    torch.manual_seed(0)
    x = start = torch.randn(512, 512, requires_grad=True)
    for _ in range(32):
        x = noisy_sine(x, 0.01)
    return torch.autograd.grad(x.sum(), start)[0]


def main() -> None:
    expected = gradient_of_chain()
    with dtr.budget("20MiB", device="cpu") as run:
        gradient = gradient_of_chain()
    print(f"{run.stats}\nSame gradient as without a budget: {torch.equal(gradient, expected)}")


if __name__ == "__main__":
    main()
