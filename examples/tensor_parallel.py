"""Trains with DTensor's tensor and sequence parallelism, under a memory limit on each rank.

A collective is never run again, so its result can leave memory only by being offloaded.

torchrun --nproc-per-node 2 examples/tensor_parallel.py --budget 16MiB --offload /var/tmp
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import torch_dtr as dtr

BATCH, LENGTH, WIDTH, HEAD = 16, 128, 64, 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # Each rank has only some of the heads, so their number is left open.
        layers = self.query, self.key, self.value
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in layers)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def make_model(device: torch.device) -> nn.Module:
    """Each rank holds a part of every product's weight, and between them, of the sequence."""
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    plan = {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "attention.query": ColwiseParallel(),
        "attention.key": ColwiseParallel(),
        "attention.value": ColwiseParallel(),
        "attention.out": RowwiseParallel(output_layouts=Shard(1)),
        "mlp_norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return nn.Sequential(*(parallelize_module(Block().to(device), mesh, plan) for _ in range(8)))


def train(model: nn.Module, device: torch.device, steps: int) -> list[Tensor]:
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    own_length = LENGTH // dist.get_world_size()
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, BATCH, own_length, WIDTH, device=device)
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().clone())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="32MiB", help="each rank's limit, or 'none'")
    parser.add_argument("--offload", help="a folder, or on a GPU 'host'")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":  # Before the budget, which takes the current device.
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=ranks)

    model = make_model(device)
    limit = None if options.budget == "none" else options.budget
    with dtr.budget(limit, offload=options.offload) as run:  # Added.
        losses = train(model, device, steps=3)
    print(f"rank {rank}: loss {losses[-1]:.4f}\n{run.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
