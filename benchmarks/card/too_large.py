"""Trains Llama 3.1 8B on cards that are far too small for it: scripts/benchmark capacity."""

import statistics
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

import torch_dtr as dtr
from benchmarks.card import cases
from benchmarks.card.llama_8b import Llama8B
from harness import memory
from harness.recipes import changing_lengths
from harness.report import Report, Row

_STEPS = 10


@dataclass(frozen=True)
class Case:
    lora: bool
    card_gib: float
    tokens: int
    lengths_change: bool = False  # Between three quarters of `tokens` and all of them.
    offloads_weights: bool = True  # And the optimizer's state. Activations may always go.

    def row(self) -> Row:
        return {
            "training": "LoRA" if self.lora else "all weights",
            "card": f"{self.card_gib:g} GiB",
            "tokens": f"{self.tokens:,}" + (", changing" if self.lengths_change else ""),
            "offloaded": "weights, state, activations" if self.offloads_weights else "activations",
        }


CASES = {
    "lora": Case(lora=True, card_gib=12, tokens=2048, lengths_change=True),
    "lora-long": Case(lora=True, card_gib=23.5, tokens=30720, offloads_weights=False),
    "full": Case(lora=False, card_gib=24, tokens=4096, lengths_change=True),
    "full-long": Case(lora=False, card_gib=24, tokens=16384),
}


def add_arguments(parser: ArgumentParser) -> None:
    cases.add_arguments(parser, CASES, _STEPS)


def capacity(options: Namespace) -> Report:
    """Llama 3.1 8B on small cards, with offloading. Slowest and median are from step 3 on."""
    measure_case = partial(_measure, steps=options.steps)
    return cases.run(options.chosen or CASES, lambda name: CASES[name].row(), measure_case)


def _measure(name: str, steps: int) -> Row:
    seconds = _train(CASES[name], steps)
    row: Row = dict(zip(["first_step_seconds", "second_step_seconds"], seconds, strict=False))
    if later := seconds[2:]:
        row |= {"slowest_seconds": max(later), "median_seconds": statistics.median(later)}
    return row | {"peak_bytes": torch.cuda.max_memory_allocated()}


def _train(case: Case, steps: int) -> list[float]:
    """Returns the seconds of each step."""
    llama, card_bytes = Llama8B(case.lora, clips_gradients=True), int(case.card_gib * memory.GIB)
    lengths = [case.tokens]
    if case.lengths_change:
        lengths = changing_lengths(3 * case.tokens // 4, case.tokens)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for every new length.
    budget = partial(dtr.budget, offload="host", offload_limit=cases.HOST_LIMIT)
    if case.offloads_weights:
        dtr.offload(llama.model)
        dtr.offload(llama.optimizer)
        # The model is made on the whole card, and enough of it must leave before that shrinks.
        with budget(3 * card_bytes // 4):
            pass
    with memory.card_of(card_bytes), budget("auto"):
        torch.cuda.reset_peak_memory_stats()
        return [llama.step(nullcontext, lengths[index % len(lengths)]) for index in range(steps)]
