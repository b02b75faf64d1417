"""What the tests of offloading share: a model that is mostly weights, and its training."""

import contextlib
import gc
import os
from pathlib import Path

import torch
from torch import nn

import torch_dtr as dtr

WIDTH, DEPTH = 128, 24
MATRIX = WIDTH * WIDTH * 4
WEIGHTS = DEPTH * MATRIX


def make_model(device="cpu"):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Tanh()) for _ in range(DEPTH))
    model = nn.Sequential(*layers)
    for weight in model.parameters():
        nn.init.orthogonal_(weight)
    return model.to(device)


def make_batch(device="cpu"):
    return torch.linspace(-99, 99, 64 * WIDTH).view(64, WIDTH).sin().to(device)


def train(model, optimizer, steps=3):
    inputs = make_batch(next(model.parameters()).device)
    for _ in range(steps):
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def contents(model, optimizer):
    return [dict(model.state_dict()), optimizer.state_dict()["state"]]


def make_pair(make_optimizer=torch.optim.AdamW, device="cpu"):
    model = make_model(device)
    return model, make_optimizer(model.parameters())


def plainly_trained(steps=3, **options):
    pair = make_pair(**options)
    train(*pair, steps)
    return contents(*pair)


def limit_of(weights, device="cpu"):
    """Room for so many times the model's weights. To be called before the model is made."""
    gc.collect()
    return dtr.memory_allocated(device) + int(weights * WEIGHTS)


def offloaded_pair(**options):
    return tuple(dtr.offload(part) for part in make_pair(**options))


def assert_offloaded_within_limit(run):
    assert run.stats.offloaded_bytes > 0
    assert run.stats.peak_bytes <= run.stats.limit_bytes


def spill_file(folder):
    """The path by which this process can reach the file that it has in the folder."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == Path(os.path.realpath(folder)):
                return link
    raise FileNotFoundError(f"no file is open in {folder}")
