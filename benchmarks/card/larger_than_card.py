"""Trains models that never fit their card, built inside the budget: scripts/benchmark larger."""

import statistics
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

import torch_dtr as dtr
from benchmarks.card import cases
from benchmarks.card.llama_8b import Llama8B
from harness import memory
from harness.report import Report, Row

_STEPS = 6


@dataclass(frozen=True)
class Case:
    lora: bool
    card_gib: float
    tokens: int
    layers: int = 32
    widths: dict[str, int] = field(default_factory=dict)  # Where they are not Llama 3.1 8B's.


# The larger two have the sizes of Qwen2.5 32B and Llama 3.1 70B.
_32B = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
CASES = {
    "8B": Case(lora=False, card_gib=16, tokens=16384),
    "32B": Case(
        lora=False, card_gib=24, tokens=8192, layers=64, widths=_32B | {"vocab_size": 152064}
    ),
    "70B": Case(lora=True, card_gib=24, tokens=8192, layers=80, widths=_70B),
}


def add_arguments(parser: ArgumentParser) -> None:
    cases.add_arguments(parser, CASES, _STEPS)


def larger(options: Namespace) -> Report:
    """Models built and trained under offload_model. The step is the median from the third on."""
    measure_case = partial(_measure_by_name, steps=options.steps)
    return cases.run(options.chosen or CASES, lambda name: {"model": name}, measure_case)


def _measure_by_name(name: str, steps: int) -> Row:
    return measure(CASES[name], steps)


def measure(case: Case, steps: int) -> Row:
    card, link = int(case.card_gib * memory.GIB), _measure_link()
    budget = dtr.budget("auto", offload="host", offload_limit=cases.HOST_LIMIT, offload_model=True)
    with memory.card_of(card), budget as run:
        llama = Llama8B(case.lora, case.layers, clips_gradients=True, **case.widths)
        seconds = [llama.step(nullcontext, case.tokens) for _ in range(steps - 1)]
        before = run.stats.compute_seconds
        seconds.append(llama.step(nullcontext, case.tokens))
        kernels = run.stats.compute_seconds - before
        weights = sum(weight.nbytes for weight in llama.model.parameters())
        trained = sum(weight.nbytes for weight in llama.model.parameters() if weight.requires_grad)
    return {
        "training": "LoRA" if case.lora else "all weights",
        "card": f"{case.card_gib:g} GiB",
        "tokens": f"{case.tokens:,}",
        "weights_gradients_and_moments_bytes": weights + 3 * trained,
        "host_bytes": torch.cuda.host_memory_stats()["allocated_bytes.peak"],
        "first_step_seconds": seconds[0],
        "step_seconds": statistics.median(seconds[2:] or seconds),
        "floor_seconds": _find_floor(kernels, weights, trained, card, link),
    }


def _find_floor(kernels: float, weights: int, trained: int, card: int, link: float) -> float:
    """A step with no recomputation, and with the whole card for whatever is being read.

    The two passes read the weights beside their kernels. Nothing hides the rest: clipping reads the
    gradients twice, and the update reads them with the weights and both moments.
    """

    def time_to_read(size: int) -> float:
        return max(size - card, 0) / link

    passes = max(kernels, 2 * time_to_read(weights))
    return passes + 2 * time_to_read(trained) + time_to_read(4 * trained)


def _measure_link() -> float:
    """Bytes a second, to the card."""
    source = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    target.copy_(source, non_blocking=True)
    end.record()
    end.synchronize()
    return 1e3 * source.nbytes / start.elapsed_time(end)
