"""The tests and measurements of scripts/gpu-check, which builds the package and then runs this."""

import argparse
import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

import torch_dtr as dtr
from benchmarks.measure import UNREACHED_LIMIT, Method, Subject, plain
from benchmarks.report import Report, Row
from models import language, vision
from models.workload import Batch, Recipe, Workload

_ROOT = Path(__file__).parents[1]
_BISECTIONS = 3
_MOST_DOUBLINGS = 4
_SPARE_ROOM = 1.25  # The search for the largest batch gets this times the plain step's growth.
_REFERENCE_CARD = 80 << 30  # Batches are scaled down for a smaller one.


def _images(count: int, side: int, classes: int) -> Batch:
    return torch.randn(count, 3, side, side), torch.randint(classes, (count,))


def _resnet50(share: float) -> Recipe:
    draw_batch = partial(_images, max(8, int(256 * share)), 224, 1000)
    return replace(vision.resnet50(tiny=False), draw_batch=draw_batch)


def _llama(share: float) -> Recipe:
    """0.95 billion parameters: large enough that the GPU, not Python, sets the pace."""
    config = transformers.LlamaConfig(
        num_hidden_layers=16, hidden_size=2048, intermediate_size=5632, num_attention_heads=16
    )
    model = transformers.LlamaForCausalLM(config)
    shape = max(1, int(8 * share)), 1024
    return replace(
        language.llama(tiny=True),
        model=model,
        blocks=list(model.model.layers),
        draw_batch=lambda: (torch.randint(config.vocab_size, shape),),
    )


def _recipes(device: torch.device, tiny: bool) -> Iterator[tuple[str, Recipe]]:
    if tiny:
        yield "resnet50", replace(vision.resnet50(tiny), draw_batch=partial(_images, 8, 64, 10))
        yield "llama", language.llama(tiny)
        return
    share = min(1, torch.accelerator.get_memory_info(device)[1] / _REFERENCE_CARD)
    for name, make in [("resnet50", _resnet50), ("llama", _llama)]:
        with device:  # Initializes the weights there, which is far quicker.
            recipe = make(share)
        yield name, recipe


class HostTraining(Subject):
    """Optimizer steps on the CPU, which stands in for a GPU in a rehearsal."""

    def __init__(self, name: str, recipe: Recipe, device: torch.device) -> None:
        self.name = name
        self.device = device
        # Most CPUs take many times longer over a convolution in bf16.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.workload = Workload(recipe, device, dtype)
        self.batch = self.workload.batch()
        self.step()  # Creates the optimizer's state.

    def prepare(self) -> None:
        self.workload.optimizer.zero_grad()
        super().prepare()

    def step(self) -> None:
        self.workload.step(self.batch)

    def budget(self, limit: int | str) -> Method:
        return partial(dtr.budget, limit, device=self.device)

    def peaks(self, method: Method) -> dict[str, int]:
        return {"allocated_peak_bytes": self.peak_bytes(method)}

    def fits(self, method: Method | None, ceiling: int) -> bool:
        """Whether a step runs in this much memory. No method means a budget."""
        if method is None:
            return not self.run(self.budget(ceiling)).failure
        return self.peak_bytes(method) <= ceiling

    def largest_batch(self, method: Method | None, ceiling: int) -> int:
        """To within an eighth, by doubling and then bisection."""
        low, high = 0, len(self.batch[0])
        for _ in range(_MOST_DOUBLINGS + 1):
            with self._batch_of(high):
                if not self.fits(method, ceiling):
                    break
            low, high = high, 2 * high
        else:
            return low
        for _ in range(_BISECTIONS):
            if (middle := (low + high) // 2) > low:
                with self._batch_of(middle):
                    low, high = (middle, high) if self.fits(method, ceiling) else (low, middle)
        return low

    @contextmanager
    def _batch_of(self, size: int) -> Iterator[None]:
        usual = self.batch
        self.batch = tuple(part[torch.arange(size) % len(part)] for part in usual)
        try:
            yield
        finally:
            self.batch = usual


class DeviceTraining(HostTraining):
    """The same on an accelerator, by its allocator's own figures."""

    def prepare(self) -> None:
        super().prepare()
        torch.accelerator.synchronize()

    def step(self) -> None:
        super().step()
        torch.accelerator.synchronize()

    def resting_bytes(self) -> int:
        self.prepare()
        return torch.accelerator.memory_allocated()

    def peaks(self, method: Method) -> dict[str, int]:
        self.prepare()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        self.run(method)
        return {
            "allocated_peak_bytes": torch.accelerator.max_memory_allocated(),
            "reserved_peak_bytes": torch.accelerator.max_memory_reserved(),
        }

    def fits(self, method: Method | None, ceiling: int) -> bool:
        """Fills the rest of the card, so that fragmentation and the automatic limit are real."""
        room = ceiling - self.resting_bytes()
        if room <= 0:
            return False
        torch.accelerator.empty_cache()
        surplus = max(0, torch.accelerator.get_memory_info()[0] - room)
        ballast = torch.empty(surplus, dtype=torch.uint8, device=self.device)
        try:
            return not self.run(method or self.budget("auto")).failure
        except RuntimeError as error:
            # Out of memory, cuDNN says that it found no engine.
            if not isinstance(error, torch.OutOfMemoryError) and "engine" not in str(error):
                raise
            return False
        finally:
            del ballast


def _run_tests(device: torch.device, report: Report) -> None:
    tests = ["tests/python/test_accelerator.py", "tests/python/test_cuda.py"]
    if device.type == "cpu":
        tests = ["tests/python/test_models.py", "-k", "no_bit and (resnet50 or llama)"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        cwd=_ROOT,
        env={**os.environ, "DTR_REQUIRE_CUDA": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    print(result.stdout, flush=True)
    summary = result.stdout.strip().rpartition("\n")[2]
    report.check("exactness tests", summary, "all pass", result.returncode == 0)


def _compare(training: HostTraining, rounds: int, report: Report) -> None:
    checkpoint: Method = training.workload.checkpointed
    plain_peak, limit = (training.peaks(m)["allocated_peak_bytes"] for m in (plain, checkpoint))
    methods = {
        "plain": plain,
        "dtr, limit not reached": training.budget(UNREACHED_LIMIT),
        "checkpoint": checkpoint,
        "dtr at checkpoint's peak": training.budget(limit),
    }
    runs = training.interleave(methods, rounds)
    rows: list[Row] = [
        {"model": training.name, "method": name, "batch": len(training.batch[0])}
        | runs[name].relative_to(runs["plain"])
        | ({} if runs[name].failure else training.peaks(method))
        for name, method in methods.items()
    ]
    report.rows += rows
    base, unreached, theirs, ours = rows
    added = [row.get("time_ratio", torch.nan) - 1 for row in (unreached, theirs, ours)]
    report.at_most(f"{training.name}: time added, limit not reached", added[0], 0.02, ".1%")
    report.at_most(f"{training.name}: time added at checkpoint's peak", added[2], added[1], ".1%")
    peak = ours.get("allocated_peak_bytes", torch.nan)
    report.at_most(f"{training.name}: peak over the limit", peak / limit, 1, ".4f")

    resting = training.resting_bytes()
    ceiling = resting + int(_SPARE_ROOM * (plain_peak - resting))
    for row, method in [(base, plain), (theirs, checkpoint), (ours, None)]:
        row |= {"largest_batch": training.largest_batch(method, ceiling), "within_bytes": ceiling}


def measure(device: torch.device, tiny: bool, report: Report, output: Path) -> None:
    """Saves after each model, so that a run which is cut short keeps what it has."""
    kind = HostTraining if device.type == "cpu" else DeviceTraining
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    for name, recipe in _recipes(device, tiny):
        gc.collect()
        gc.freeze()  # Or the collection before each step would walk all of transformers.
        print(f"Measuring {name}", flush=True)
        try:
            _compare(kind(name, recipe, device), 2 if tiny else 9, report)
        finally:
            gc.unfreeze()
            for row in report.rows:
                row["device"] = card
            report.save(output)


def main() -> int:
    """The exit status is 1 if a test failed or, on a GPU, a target was missed."""
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    rehearsal = options.device.type == "cpu"

    report = Report()
    _run_tests(options.device, report)
    measure(options.device, rehearsal, report, options.output)
    print(f"\n{report.markdown()}\n\nWrote {options.output}")
    if rehearsal:
        print("This was a rehearsal at tiny sizes, where the targets mean nothing.")
    binding = report.checks[:1] if rehearsal else report.checks
    return int(any(check["verdict"] != "met" for check in binding))


if __name__ == "__main__":
    sys.exit(main())
