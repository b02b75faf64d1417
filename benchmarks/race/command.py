"""scripts/benchmark race"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.race import plot, results, rounds
from benchmarks.race.jobs import JOBS
from harness.launch import positive
from harness.report import Report, Row


@dataclass
class _RaceReport(Report):
    details: list[Row] = field(default_factory=list)  # Saved, but not printed.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", dest="chosen", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS)
    )
    parser.add_argument(
        "--rounds", type=positive, default=rounds.ROUNDS, help="each method keeps its best"
    )
    parser.add_argument(
        "--steps", type=positive, default=rounds.STEPS, help="the last third of them is timed"
    )
    parser.add_argument("--tiny", action="store_true", help="models of a few blocks, for a trial")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results, as SVG")


def race(options: Namespace) -> Report:
    """Nine jobs of real size on a card: our time at the peak of each kind of checkpointing."""
    report, finished = _RaceReport(), {}
    for job in (JOBS[name] for name in options.chosen or JOBS):
        if missing := job.missing_libraries():
            report.not_measured(job.title, f"needs {' and '.join(missing)}")
        else:
            finished[job.title] = rounds.race(job, options.rounds, options.steps, options.tiny)
    results.add_to(report, finished)
    report.details = results.details(finished)
    if options.plot:
        plot.draw(finished, options.plot)
    return report
