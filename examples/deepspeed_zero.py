"""Trains with DeepSpeed's ZeRO-2 or ZeRO-3, under a memory limit on each rank.

torchrun --nproc-per-node 2 examples/deepspeed_zero.py --stage 2 --budget 32MiB
torchrun --nproc-per-node 2 examples/deepspeed_zero.py --stage 3 --budget 32MiB
"""

import argparse
import os

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import torch_dtr as dtr

BATCH, LENGTH, WIDTH = 16, 64, 64
# DeepSpeed's default buckets have up to 500 million elements, and they count towards the limit.
BUCKET = 50_000


def make_engine(stage: int) -> deepspeed.DeepSpeedEngine:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True) for _ in range(6)]
    model = nn.Sequential(*layers)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": BUCKET,
            "allgather_bucket_size": BUCKET,
            # By default ZeRO-3 would keep all weights of so small a model gathered.
            "stage3_prefetch_bucket_size": BUCKET,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine: deepspeed.DeepSpeedEngine, steps: int) -> list[Tensor]:
    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(steps):
        inputs, targets = torch.randn(2, BATCH, LENGTH, WIDTH, device=engine.device)
        loss = F.mse_loss(engine(inputs), targets)
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach().clone())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="32MiB", help="each rank's limit, or 'none'")
    parser.add_argument("--stage", type=int, choices=(2, 3), default=2)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed(init_method=options.init_method, rank=rank, world_size=ranks)

    engine = make_engine(options.stage)
    limit = None if options.budget == "none" else options.budget
    with dtr.budget(limit, device=engine.device) as run:  # Added.
        losses = train(engine, steps=3)
    print(f"rank {rank}: loss {losses[-1]:.4f}\n{run.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
