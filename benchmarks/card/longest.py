"""The longest sequence on which Llama 3.1 8B trains on one card: scripts/benchmark longest."""

import bisect
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import torch_dtr as dtr
from benchmarks.card import cases
from benchmarks.card.llama_8b import Llama8B
from harness import memory
from harness.launch import positive
from harness.report import Report, Row

_K = 1024
_STEPS = 3
# Eight lengths in each octave, up to the model's million positions.
_LENGTHS_K = sorted({eighths * 2**octave // 8 for octave in range(10) for eighths in range(8, 17)})


@dataclass(frozen=True)
class Way:
    title: str
    chunks_its_loss: bool = False
    budget: dict[str, Any] | None = None
    peer: str = ""  # A method of Llama8B.

    def open(self, llama: Llama8B, host: str) -> AbstractContextManager[Any]:
        if self.budget is not None:
            return dtr.budget("auto", **self.budget, offload_limit=host if self.budget else "auto")
        return getattr(llama, self.peer)() if self.peer else nullcontext()


_OFFLOADING = {"offload": "host", "offload_model": True}
WAYS = {
    "plain": Way("plain PyTorch"),
    "checkpoint": Way("checkpoint", peer="checkpointed"),
    "strong": Way(
        "checkpoint, a chunked head, offloaded layer inputs",
        chunks_its_loss=True,
        peer="with_offloaded_checkpoint_inputs",
    ),
    "dtr": Way("dtr", budget={}),
    "chunked": Way("dtr, offload_model, a chunked head", True, _OFFLOADING),
    "inexact": Way("dtr, offload_model, exact=False", budget=_OFFLOADING | {"exact": False}),
}
CASES = {f"{way}-{card:g}": (WAYS[way], card) for card in (23.5, 79) for way in WAYS}


def add_arguments(parser: ArgumentParser) -> None:
    cases.add_arguments(parser, CASES, _STEPS)
    parser.add_argument("--all-weights", action="store_true", help="train those, and not LoRA")
    parser.add_argument("--host", default="256GiB", metavar="SIZE", help="our offload_limit")
    parser.add_argument("--length", type=positive, metavar="K", help="try only so many K tokens")


def longest(options: Namespace) -> Report:
    """The longest sequence for each method, with its time and its host memory."""

    def describe(name: str) -> Row:
        return {"card": f"{CASES[name][1]:g} GiB", "method": CASES[name][0].title}

    measure = partial(_measure, options=options)
    return cases.run(options.chosen or CASES, describe, measure)


def _measure(name: str, options: Namespace) -> Row:
    way, card_gib = CASES[name]
    llama = Llama8B(lora=not options.all_weights)
    llama.chunks_its_loss = way.chunks_its_loss
    found: dict[int, Row] = {}

    def fails(length_k: int) -> bool:
        memory.release_cache()
        torch._C._host_emptyCache()
        torch.cuda.reset_peak_host_memory_stats()
        try:
            with way.open(llama, options.host):
                seconds = [llama.step(nullcontext, length_k * _K) for _ in range(options.steps)]
        except torch.OutOfMemoryError:
            memory.drop_failed_backward_pass()
            return True
        pinned = torch.cuda.host_memory_stats().get("active_bytes.peak", 0)
        found[length_k] = {
            "first_step_seconds": seconds[0],
            "last_step_seconds": seconds[-1],
            "host_bytes": pinned,
        }
        return False

    with memory.card_of(int(card_gib * memory.GIB)):
        bisect.bisect_left([options.length] if options.length else _LENGTHS_K, True, key=fails)
    return {"longest": f"{max(found)}K", **found[max(found)]} if found else {"longest": "none"}
