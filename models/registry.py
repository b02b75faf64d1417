"""The names of the workloads, and how to build one."""

from importlib import import_module

import torch

from models.workload import Workload

# Each name is a function of its module that takes `tiny` and returns a Recipe. Modules are imported
# on demand, as torchvision and transformers take seconds to load.
_MODULES = {
    "resnet50": "vision",
    "densenet121": "vision",
    "inception": "vision",
    "mobilenet": "vision",
    "unet": "unet",
    "gpt2": "language",
    "llama": "language",
    "moe": "language",
    "transformer": "translation",
    "lstm": "recurrent",
    "gru": "recurrent",
    "treelstm": "treelstm",
    "act": "act",
    "deepspeech": "deepspeech",
    "unrolled_gan": "unrolled_gan",
}

NAMES = tuple(_MODULES)
BENCHMARKS = ("resnet50", "densenet121", "gpt2", "llama", "lstm")
SIZES = ("tiny", "benchmark")


def build(
    name: str,
    size: str = "benchmark",
    device: torch.device | str = "cpu",
    *,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Workload:
    """Builds a workload. Seeds torch's generators, so that two builds train identically."""
    if name not in _MODULES:
        raise ValueError(f"unknown model {name!r}; choose one of {', '.join(NAMES)}")
    if size not in SIZES:
        raise ValueError(f"unknown size {size!r}; choose one of {', '.join(SIZES)}")
    make_recipe = getattr(import_module(f"models.{_MODULES[name]}"), name)
    torch.manual_seed(seed)
    return Workload(make_recipe(tiny=size == "tiny"), torch.device(device), dtype)
