"""Measures torch_dtr. Each command prints Markdown tables and saves them as JSON.

race, capacity, larger and longest run on a GPU, or else on the CUDA stand-in. The others run on
the CPU.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import models
from benchmarks import (
    compiled,
    correctness,
    losses,
    offload,
    overhead,
    peers,
    plot,
    prediction,
    recomputation,
)
from benchmarks.card import larger_than_card, longest, too_large
from benchmarks.card.choice import card_label, find_a_card
from benchmarks.peers import LARGE_MODELS
from benchmarks.race import command as race
from harness import stand_in
from harness.launch import KEEP_MEMORY, RETURN_MEMORY, positive, restart_with
from harness.report import Report, machine
from models import BENCHMARKS


@dataclass(frozen=True)
class Command:
    run: Callable[[argparse.Namespace], Report]
    models: Sequence[str]
    repeats: int
    size: str = "benchmark"
    malloc: Mapping[str, str] | None = None
    in_all: bool = True


COMMANDS = {
    "exact": Command(correctness.exact, BENCHMARKS, 4),
    "resident": Command(correctness.resident, BENCHMARKS, 3, malloc=RETURN_MEMORY),
    "defaults": Command(correctness.defaults, BENCHMARKS, 7, malloc={}),
    "flat": Command(correctness.flat, ("llama", "treelstm"), 1000, "tiny", RETURN_MEMORY),
    "unreached": Command(overhead.unreached, LARGE_MODELS, 30),
    "operators": Command(overhead.operators, (), 100),
    "bookkeeping": Command(overhead.bookkeeping, ("lstm", "treelstm"), 15),
    "attribution": Command(overhead.attribution, BENCHMARKS, 5),
    "scaling": Command(overhead.scaling, (), 30),
    "log-cost": Command(overhead.log_cost, ("resnet50",), 7),
    "predict": Command(prediction.predict, BENCHMARKS, 3),
    "checkpoints": Command(peers.checkpoints, BENCHMARKS, 7),
    "recomputation": Command(recomputation.recomputation, recomputation.VARIED_MODELS, 7),
    "lowest": Command(peers.lowest, BENCHMARKS, 2),
    "offload": Command(offload.offload, (), 8, malloc={}),
    "losses": Command(losses.losses, (), 3, in_all=False),
    "compile": Command(compiled.compiled, LARGE_MODELS, 11, in_all=False),
    "plot": Command(plot.plot, LARGE_MODELS, 1),
    "record": Command(prediction.record, BENCHMARKS, 2, in_all=False),
}


@dataclass(frozen=True)
class CardCommand:
    run: Callable[[argparse.Namespace], Report]
    add_arguments: Callable[[argparse.ArgumentParser], None]  # `chosen` among them: what to run.


CARD_COMMANDS = {
    "race": CardCommand(race.race, race.add_arguments),
    "capacity": CardCommand(too_large.capacity, too_large.add_arguments),
    "larger": CardCommand(larger_than_card.larger, larger_than_card.add_arguments),
    "longest": CardCommand(longest.longest, longest.add_arguments),
}


def _parse() -> argparse.Namespace:
    saving = argparse.ArgumentParser(add_help=False)
    saving.add_argument("--results", type=Path, default=Path("results"), metavar="FOLDER")
    shared = argparse.ArgumentParser(add_help=False, parents=[saving])
    shared.add_argument("--models", nargs="+", choices=models.NAMES, metavar="NAME")
    shared.add_argument("--repeats", type=positive, help="timed rounds, or steps")
    shared.add_argument("--size", choices=models.SIZES)

    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers.add_parser(
        "all", parents=[shared], help="Every command for the CPU but losses, compile and record."
    )
    parsers = {
        name: subparsers.add_parser(
            name, parents=[shared], help=command.run.__doc__, description=command.run.__doc__
        )
        for name, command in COMMANDS.items()
    }
    parsers["compile"].add_argument(
        "--backend", default="inductor", help="or aot_eager, which compiles sooner"
    )
    parsers["losses"].add_argument("--losses", nargs="+", choices=["SFT", "DPO", "distillation"])
    parsers["predict"].add_argument("--policy", default="online")
    parsers["plot"].add_argument("-o", "--output", type=Path, help="an .svg or .png file")
    parsers["record"].add_argument("folder", type=Path)
    for name, on_card in CARD_COMMANDS.items():
        text = on_card.run.__doc__
        on_card.add_arguments(
            subparsers.add_parser(name, parents=[saving], help=text, description=text)
        )
    return parser.parse_args()


def main() -> int:
    """The exit status is 1 if a target was missed."""
    options = _parse()
    if options.command == "all":
        names = [name for name, command in COMMANDS.items() if command.in_all]
        calls = ([sys.executable, "-m", "benchmarks", name, *sys.argv[2:]] for name in names)
        return max(int(subprocess.call(call) != 0) for call in calls)

    if options.command in CARD_COMMANDS:
        find_a_card(stand_in.STEADY_CLOCK)
        run = CARD_COMMANDS[options.command].run
        return _measure(run, options, options.chosen, f"{card_label()}; {machine()}")

    command = COMMANDS[options.command]
    restart_with(KEEP_MEMORY if command.malloc is None else command.malloc)
    chosen = options.models
    for key in ("models", "repeats", "size"):
        setattr(options, key, getattr(options, key) or getattr(command, key))
    return _measure(command.run, options, chosen, machine())


def _measure(
    run: Callable[[argparse.Namespace], Report],
    options: argparse.Namespace,
    chosen: Sequence[str] | None,
    hardware: str,
) -> int:
    print(f"## {options.command}\n\n{run.__doc__}\n\n{hardware}\n", flush=True)
    report = run(options)
    # A run on some models does not overwrite the results of the others.
    stem = ".".join([options.command, *(chosen or ())])
    report.save(options.results / f"{stem}.json", hardware)
    print(report.markdown(), end="\n\n")
    return int(any(check["verdict"] != "met" for check in report.checks))


if __name__ == "__main__":
    sys.exit(main())
