"""Trains with torch.distributed.pipelining. Each rank runs one stage, under its own memory limit.

torchrun --nproc-per-node 2 examples/pipeline.py --budget 24MiB
torchrun --nproc-per-node 2 examples/pipeline.py --budget 16MiB --schedule 1f1b
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import torch_dtr as dtr

WIDTH, MICROBATCHES = 64, 4
SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


def make_layers(device: torch.device) -> nn.Module:
    """This rank's part of the model."""
    torch.manual_seed(dist.get_rank())
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers).to(device)


def train(layers: nn.Module, device: torch.device, schedule_name: str, steps: int) -> list[Tensor]:
    """Only the last stage has losses to give: one for each microbatch of the last step."""
    stage = PipelineStage(layers, dist.get_rank(), dist.get_world_size(), device)
    schedule = SCHEDULES[schedule_name](stage, MICROBATCHES, loss_fn=F.mse_loss)
    optimizer = torch.optim.AdamW(layers.parameters())
    data = torch.Generator(device).manual_seed(0)  # The first and last stages must draw alike.
    losses: list[Tensor] = []
    for _ in range(steps):
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, 32, 64, WIDTH, device=device, generator=data)
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        else:
            schedule.step()
        optimizer.step()
    return [loss.detach() for loss in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="24MiB", help="each rank's limit, or 'none'")
    parser.add_argument("--schedule", choices=SCHEDULES, default="gpipe")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":  # Before the budget, which takes the current device.
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=ranks)

    layers = make_layers(device)
    with dtr.budget(None if options.budget == "none" else options.budget) as run:  # Added.
        losses = train(layers, device, options.schedule, steps=3)
    if losses:
        print(f"loss {torch.stack(losses).mean():.4f}")
    print(f"rank {rank}:\n{run.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
