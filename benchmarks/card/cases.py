"""Runs a table of trainings on the card, each in a process of its own.

So nothing that is learned or offloaded in one case helps in the next.
"""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable

from harness import stand_in
from harness.launch import positive
from harness.report import Report, Row, modelled
from harness.workers import Failure, run_cells

_SECONDS_PER_CASE = 1800
# The stand-in's pinned memory takes none of the host's.
HOST_LIMIT = "1TiB" if stand_in.IN_USE else "auto"


def add_arguments(parser: ArgumentParser, names: Iterable[str], steps: int) -> None:
    names = list(names)
    parser.add_argument(
        "--cases", dest="chosen", nargs="+", choices=names, metavar="CASE", help=", ".join(names)
    )
    parser.add_argument("--steps", type=positive, default=steps)


def run(
    names: Iterable[str], describe: Callable[[str], Row], measure: Callable[[str], Row]
) -> Report:
    """Each row has what `describe` and `measure` make of a name. The latter must be picklable."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Expandable segments log every flush.
    stand_in.steady_the_clock_of_workers()
    report = Report()

    def note(name: str, result: Row | Failure) -> None:
        if isinstance(result, Failure):
            report.check(name, result.detail.partition("\n")[0], "trains", False)
            result = {"note": "fails"}
        report.add(**describe(name), **result)
        print(f"  {name}: {result.get('note', 'trained')}", file=sys.stderr, flush=True)

    for name in names:
        run_cells(measure, [name], note, timeout=_SECONDS_PER_CASE)
    return Report(modelled(report.rows), report.checks) if stand_in.IN_USE else report
