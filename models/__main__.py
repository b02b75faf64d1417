"""Trains a model for a few steps under a budget: python -m models resnet50 --budget 600MiB"""

import argparse
import sys
import time
from functools import partial

import models
import torch_dtr as dtr


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("name", choices=models.NAMES, metavar="NAME", help=", ".join(models.NAMES))
    parser.add_argument("--budget", help="such as 600MiB or auto; without it, only track the peak")
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--size", choices=models.SIZES, default="benchmark")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--log", metavar="FILE", help="record the last step")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    try:
        budget = partial(dtr.budget, options.budget, device=options.device, policy=options.policy)
        budget()  # Refuses bad options before the model is built.
        workload = models.build(options.name, options.size, options.device)
        for step in range(1, options.steps + 1):
            batch = workload.batch(step)
            log = options.log if step == options.steps else None
            start = time.perf_counter()
            with budget(log=log) as run:
                loss = workload.step(batch).item()
            print(f"step {step}: loss {loss:.4f}, {time.perf_counter() - start:.2f} s")
    except (ValueError, OSError, dtr.BudgetExceeded) as error:
        sys.exit(f"error: {error}")
    print(run.stats)


if __name__ == "__main__":
    main()
