"""The nine jobs of the race."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from benchmarks.race import architectures
from benchmarks.race.training import Training

_MOST_COMPILATIONS = 64  # Blocks of one class share their code, and so Dynamo's limit.


@dataclass(frozen=True)
class Job:
    title: str
    architecture: Callable[[bool], Training]
    compiled: bool = False  # Each block on its own, so that a checkpoint can go around it.
    lengths_change: bool = False
    libraries: tuple[str, ...] = ()  # Besides transformers and torchvision.

    def missing_libraries(self) -> list[str]:
        return [name for name in self.libraries if find_spec(name) is None]

    def build(self, tiny: bool) -> Training:
        """Some jobs change settings of the whole process, so build only one in each."""
        torch.manual_seed(0)
        training = self.architecture(tiny)
        if self.compiled:
            torch._dynamo.config.recompile_limit = _MOST_COMPILATIONS
            for block in training.blocks:
                vars(block)["forward"] = torch.compile(block.forward)
        return training


JOBS = {
    "llama": Job("Llama 1B", architectures.llama_1b),
    "compiled": Job(
        "Llama 1B, blocks compiled", architectures.llama_1b, compiled=True, libraries=("triton",)
    ),
    "lora": Job("Llama 8B, LoRA", architectures.llama_8b_lora, libraries=("peft",)),
    "lengths": Job(
        "Qwen3 0.6B, LoRA, changing lengths",
        architectures.qwen3_lora,
        lengths_change=True,
        libraries=("peft",),
    ),
    "gpt2": Job("GPT-2 medium, autocast", architectures.gpt2_medium),
    "experts": Job("Mixture of experts", architectures.mixture_of_experts),
    "whisper": Job("Whisper medium", architectures.whisper_medium),
    "vit": Job("ViT-L", architectures.vit_large),
    "resnet50": Job("ResNet-50", architectures.resnet50),
}
