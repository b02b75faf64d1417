"""count_branches.py LIBRARY: trains a small transformer on the library that counts its branches.

See BranchProfile.cmake. The counts decide how the code is laid out, and never what it computes.
"""

import ctypes
import sys

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, BLOCKS = 64, 2, 12
BATCH, TOKENS = 12, 96  # Enough for calls to be considered for tiles.
FAR_LIMIT = 1 << 40


class Block(nn.Module):
    """Has the usual mix of products, views, casts and pointwise operators."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=1)
        q = q * 0.5 + torch.cat((-q[..., 8:], q[..., :8]), -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        normed = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        gate, value = self.up(normed.bfloat16().float()).chunk(2, -1)
        return torch.add(x, self.down(F.silu(gate) * value))


def step(model: nn.Module, length: int) -> None:
    tokens = torch.randint(WIDTH, (BATCH, length))
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    torch.autograd.backward(loss)
    model.zero_grad()


def main() -> None:
    library = ctypes.PyDLL(sys.argv[1])
    library.close_budget.restype = ctypes.c_int64
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), *(Block() for _ in range(BLOCKS)))

    library.open_budget(ctypes.c_int64(FAR_LIMIT))
    for length in range(TOKENS, TOKENS - 16, -1):
        step(model, length)
    peak = library.close_budget()

    library.open_budget(ctypes.c_int64(peak * 2 // 3))
    for _ in range(12):
        step(model, TOKENS)
    library.close_budget()


if __name__ == "__main__":
    main()
