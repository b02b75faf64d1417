"""Trains Llama 3.1 8B on cards that are smaller than its weights and optimizer state.

On the stand-in: tests/cuda_stand_in/run .venv/bin/python -m benchmarks.card.too_large
"""

from functools import partial

import torch_dtr as dtr
from benchmarks.card import memory, stand_in
from benchmarks.card.llama_8b import Llama8B
from benchmarks.report import Report, modelled

_STEPS = 7  # Costs are measured in the first three, and then a plan is made.


def measure(report: Report, lora: bool, tokens: int, card_gib: int) -> None:
    memory.release_cache()
    llama = Llama8B(lora)
    dtr.offload(llama.model)
    dtr.offload(llama.optimizer)
    # The stand-in's pinned memory takes none of the host's.
    host_limit = "100GiB" if stand_in.IN_USE else "auto"
    budget = partial(dtr.budget, offload="host", offload_limit=host_limit, policy="plan")
    with budget("2GiB"):  # The model is made on the whole card, and leaves before that shrinks.
        pass
    with memory.card_of(card_gib * memory.GIB):
        seconds, peak = llama.settle(partial(budget, "auto"), tokens, _STEPS)
    report.add(
        training="LoRA" if lora else "all weights",
        tokens=tokens,
        card_bytes=card_gib * memory.GIB,
        peak_bytes=peak,
        step_seconds=seconds,
    )


def main() -> None:
    report = Report()
    measure(report, lora=False, tokens=4096, card_gib=40)
    measure(report, lora=True, tokens=2048, card_gib=12)
    print(Report(modelled(report.rows) if stand_in.IN_USE else report.rows).markdown())
    if stand_in.IN_USE:
        print(stand_in.CAVEAT)


if __name__ == "__main__":
    main()
