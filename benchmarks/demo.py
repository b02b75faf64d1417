"""Trains a model twice, in plain PyTorch and with half the memory, and compares the two runs."""

import argparse
import statistics
import sys

import models
from benchmarks.launch import KEEP_MEMORY, positive, restart_with
from benchmarks.measure import (
    WARM_UP_STEPS,
    Method,
    Samples,
    budgeted,
    differing,
    plain,
    training_of,
)
from benchmarks.report import Report, machine

_MIB = 2**20


def _train(method: Method, options: argparse.Namespace) -> tuple[list[dict[str, str]], Samples]:
    fingerprints, samples = [], Samples()
    with training_of(options.model, options.size) as training:
        for fingerprint in training.fingerprints(method, options.steps, samples):
            fingerprints.append(fingerprint)
            loss, seconds = training.loss.item(), samples.seconds[-1]
            print(f"  step {len(fingerprints)}: loss {loss:.7f}, {seconds:.2f} s", flush=True)
    if samples.failure:
        sys.exit(samples.failure)
    return fingerprints, samples


def _warm_seconds(samples: Samples) -> float:
    return statistics.median(samples.seconds[WARM_UP_STEPS:] or samples.seconds)


def main() -> int:
    restart_with(KEEP_MEMORY)
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", choices=models.NAMES)
    parser.add_argument("--steps", type=positive, default=7)
    parser.add_argument("--size", choices=models.SIZES, default="benchmark")
    options = parser.parse_args()

    print(f"Training {options.model} on random data: {machine()}", flush=True)
    with training_of(options.model, options.size) as training:
        resting, plain_peak, limit = training.resting, training.plain_peak, training.limit_at(0.5)
    print(
        f"Weights, optimizer state and the batch take {resting / _MIB:.0f} MiB. A plain step adds "
        f"{(plain_peak - resting) / _MIB:.0f} MiB; the budget allows half of that."
    )
    print("\nPlain PyTorch", flush=True)
    reference, baseline = _train(plain, options)
    print(f"\nThe same, inside `with dtr.budget({limit}):`", flush=True)
    run, ours = _train(budgeted(limit), options)

    peak = max(stats.peak_bytes for stats in ours.stats)
    report = Report()
    report.add(run="plain PyTorch", peak_bytes=plain_peak, step_seconds=_warm_seconds(baseline))
    report.add(
        run="torch-dtr",
        peak_bytes=peak,
        step_seconds=_warm_seconds(ours),
        limit_bytes=limit,
        recomputed_operators=ours.stats[-1].recomputed_ops,
    )
    print(f"\n{report.markdown()}\n")
    if wrong := differing(reference, run):
        print(f"These tensors differ between the runs: {', '.join(sorted(wrong))}")
    else:
        print(
            f"Loss, gradients, weights, buffers and RNG state ({len(run[-1])} tensors) were "
            "identical, bit for bit, after every step."
        )
    return int(bool(wrong) or peak > limit)


if __name__ == "__main__":
    sys.exit(main())
