"""Trains with DDP or FSDP2. Each rank has its own memory limit, and writes its own log.

torchrun --nproc-per-node 2 examples/data_parallel.py --budget 32MiB
torchrun --nproc-per-node 2 examples/data_parallel.py --fsdp --log-file 'step.{rank}.log'
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_dtr as dtr

WIDTH = 64


def make_model(device: torch.device, fsdp: bool) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True) for _ in range(6)]
    model = nn.Sequential(*layers).to(device)
    if not fsdp:
        return DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, device: torch.device, steps: int) -> list[Tensor]:
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, 16, 64, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().clone())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="32MiB", help="each rank's limit")
    parser.add_argument("--fsdp", action="store_true", help="use FSDP2 in place of DDP")
    parser.add_argument("--log-file", help="a file name with {rank} in it")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":  # Before the budget, which takes the current device.
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=ranks)

    model = make_model(device, options.fsdp)
    with dtr.budget(options.budget, log=options.log_file) as run:  # Added.
        losses = train(model, device, steps=5)
    print(f"rank {rank}: loss {losses[-1]:.4f}\n{run.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
