"""Runs steps in processes of their own, so that the plain one has never imported torch_dtr.

Importing it already puts its allocator in PyTorch's place, which the plain step must not pay for.
"""

import gc
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch

import models

Step = Callable[[], Any]
_WARM_UP_STEPS = 4


def make_chain(operators: int, tensor_bytes: int, backward: bool) -> Step:
    start = torch.randn(tensor_bytes // 4, requires_grad=True)

    def step() -> None:
        x = start
        for _ in range(operators // 2 if backward else operators):
            x = x.tanh()
        if backward:
            torch.autograd.grad(x.sum(), start)

    return step


@dataclass(frozen=True)
class ChainStep:
    operators: int
    tensor_bytes: int
    backward: bool
    runs_per_turn = 2  # The first, untimed, refills the caches after the other process's turn.
    counts_opening = False  # Opening a budget is no cost of an operator.

    def build(self) -> Callable[[], Step]:
        # One thread does all the work, and a machine's cores can differ in speed.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        step = make_chain(self.operators, self.tensor_bytes, self.backward)
        return lambda: step


@dataclass(frozen=True)
class ModelStep:
    name: str
    size: str
    runs_per_turn = 1
    counts_opening = True

    def build(self) -> Callable[[], Step]:
        tiny = models.build(self.name, "tiny")
        tiny.step(tiny.batch())  # Loads the kernels' code, which is no growth of a step.
        del tiny
        gc.collect()
        workload, seeds = models.build(self.name, self.size), count()

        def prepare() -> Step:
            workload.optimizer.zero_grad()
            return partial(workload.step, workload.batch(next(seeds)))

        return prepare


# `build` gives a function that prepares the next step, untimed, and returns it.
Work = ChainStep | ModelStep


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)
    recomputing: list[float] = field(default_factory=list)
    resident_growth: int = 0  # The most since the model was built.


def take_turns(work: Work, limit: int, rounds: int, pairs: int = 3) -> tuple[Measured, Measured]:
    """Ours, then plain PyTorch's. Several pairs share the rounds, as each process has its luck."""
    results = Measured(), Measured()
    for _ in range(pairs):
        with ExitStack() as stack:
            turns = [
                (stack.enter_context(_start(work, each)), result)
                for each, result in zip((limit, None), results, strict=True)
            ]
            for round_ in range(-_WARM_UP_STEPS, -(-rounds // pairs)):
                for process, result in turns[:: 1 if round_ % 2 else -1]:
                    _run_step(process, result if round_ >= 0 else Measured())
    return results


def _start(work: Work, limit: int | None) -> subprocess.Popen[bytes]:
    code = "from benchmarks.solo import serve; serve()"
    process = subprocess.Popen(
        [sys.executable, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    )
    _send(process.stdin, (work, limit))
    return process


def _run_step(process: subprocess.Popen[bytes], result: Measured) -> None:
    time.sleep(0.02)  # Until the other process's OpenMP workers have stopped spinning.
    _send(process.stdin, "step")
    assert process.stdout is not None
    seconds, recomputing, result.resident_growth = pickle.load(process.stdout)
    result.seconds.append(seconds)
    result.recomputing.append(recomputing)


def _send(stream: IO[bytes] | None, message: object) -> None:
    assert stream is not None
    pickle.dump(message, stream)
    stream.flush()


def process_bytes(field_name: str) -> int:
    """A figure of the kernel's about this process, such as VmRSS or VmHWM."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field_name].split()[0]) * 1024


def serve() -> None:
    """Runs a step for each message on standard input, and answers with its figures."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get among the answers.
    messages = os.fdopen(0, "rb")
    work, limit = pickle.load(messages)
    scope: Any = nullcontext()
    if limit is not None:
        import torch_dtr

        scope = torch_dtr.budget(limit, device="cpu")
    prepare = work.build()
    gc.freeze()
    Path("/proc/self/clear_refs").write_text("5")
    before = process_bytes("VmRSS")
    while messages.peek(1):
        pickle.load(messages)
        for _ in range(work.runs_per_turn):
            step = prepare()
            gc.collect()
            opened = time.perf_counter()
            with scope as run:
                started = time.perf_counter()
                step()
                ended = time.perf_counter()
            seconds = time.perf_counter() - opened if work.counts_opening else ended - started
        recomputing = run.stats.recompute_seconds if run else 0
        _send(answers, (seconds, recomputing, process_bytes("VmHWM") - before))
    assert limit is not None or "torch_dtr" not in sys.modules
    os._exit(0)  # Or Triton reports the frozen objects as leaked.
