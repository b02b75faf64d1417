"""The parts of the check, most important first. As a program, measures one and saves its report.

Each has a process of its own: the allocator is chosen at start-up, and what cuDNN or a budget has
learned in one part must not help the next.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.card import offload as offload_time
from benchmarks.race.jobs import JOBS
from harness import stand_in
from harness.report import Report, modelled
from tools.gpu_check import (
    cost,
    full_card,
    host_time,
    kernels,
    largest_batch,
    offload,
    race,
    tiles,
)

NATIVE, EXPANDABLE = "expandable_segments:False", "expandable_segments:True"


@dataclass(frozen=True)
class Part:
    table: str  # Parts with the same columns share one.
    case: str
    measure: Callable[[Report], None]
    allocator: str = NATIVE
    kind: str = ""  # The table with which --parts chooses it, if that is not its own.

    @property
    def option(self) -> str:
        """The word that chooses this part, and the others of its kind, in --parts."""
        return (self.kind or self.table).replace(" ", "-")

    @property
    def name(self) -> str:
        return f"{self.table}, {self.case}"


def parts(device: str, race_jobs: Iterable[str] = race.DEFAULT_JOBS) -> list[Part]:
    def per_model(table: str, measure: Callable[[str, str, Report], None]) -> list[Part]:
        return [Part(table, m, partial(measure, m, device)) for m in ("llama", "resnet50")]

    costs = per_model("cost", cost.measure)
    batches = per_model("largest batch", largest_batch.measure)
    if device == "cpu":
        return [*costs, *batches]
    runs = {
        "llama": full_card.llama,
        "resnet50, cudnn.benchmark": full_card.resnet50_under_cudnn_benchmark,
        "llama, changing lengths": full_card.llama_with_changing_lengths,
    }
    native = [Part("full card", case, run) for case, run in runs.items()]
    expandable = [
        Part("full card", f"{case}, expandable", run, EXPANDABLE) for case, run in runs.items()
    ]
    bits = Part("bits", "llama in bf16", full_card.llama_bits)
    host = Part("host time", "limit far off", partial(host_time.measure, device))
    foreign = [Part("kernels", kind, partial(kernels.measure, kind)) for kind in kernels.LIBRARIES]
    offloading = [
        Part("offloading", "bits", offload.bits),
        Part(
            "time of offloading", "LoRA", partial(offload_time.measure, layers=8), kind="offloading"
        ),
        Part("offloading", "bits of a larger model", offload.bits_of_a_larger_model),
        Part(
            "larger than the card", "time", offload.time_of_a_larger_model, EXPANDABLE, "offloading"
        ),
    ]
    racing = [
        Part(table, name, partial(measure, JOBS[name]), kind="race")
        for name in race_jobs
        for table, measure in [("race", race.times), ("race bits", race.bits)]
    ]
    by_rows = [
        Part("by rows", "a loss", tiles.bits),
        Part("split products", "a head", tiles.split_products, kind="by rows"),
    ]
    first = [native[0], bits, costs[0], host, *by_rows, *offloading]
    # Only the race's first job is early, so that the others cannot crowd out the foreign kernels.
    later = [*racing[2:], *native[1:], *expandable, costs[1], *batches]
    return [*first, *racing[:2], *foreign, *later]


def main() -> None:
    device, name, output = sys.argv[1:]
    report = Report()
    next(part for part in parts(device, JOBS) if part.name == name).measure(report)
    card = torch.cuda.get_device_name() if device == "cuda" else device
    rows = [{**row, "device": card} for row in report.rows]
    Report(modelled(rows) if stand_in.IN_USE else rows, report.checks).save(Path(output))


if __name__ == "__main__":
    main()
