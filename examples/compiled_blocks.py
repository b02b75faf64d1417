"""Trains a model whose blocks are compiled, under a memory limit.

Inductor's kernels are recomputed one by one, as eager operators are.

python examples/compiled_blocks.py --budget 32MiB
"""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import torch_dtr as dtr

WIDTH = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


def make_model() -> nn.Sequential:
    return nn.Sequential(*(Block() for _ in range(8)))


def compile_blocks(blocks: Iterable[nn.Module], backend: str) -> None:
    for block in blocks:
        block.compile(backend=backend)


def train(model: nn.Module, steps: int) -> list[Tensor]:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(2048, WIDTH, requires_grad=True)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="32MiB")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    model = make_model()
    compile_blocks(model, options.backend)
    with dtr.budget(options.budget, device="cpu") as run:  # Added.
        losses = train(model, steps=5)
    print(f"loss {losses[-1]:.4f}\n{run.stats}")


if __name__ == "__main__":
    main()
