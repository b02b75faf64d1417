#!/usr/bin/env python3
"""Checks the policies against their targets on the logs published with the DTR paper.

FOLDER holds the logs and reference.csv, the results of the paper's simulator. The exit status is
1 if a target is missed.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_SLOWDOWN = 2  # Past this the reference counts a run as thrashed.
CLIFF_LOGS = ("resnet32", "lstm")
CALLS_PER_CELL = 20
TYPICAL_OPERATOR_US = 20

Run = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    runs: list[Run]
    cpu_seconds: float
    max_rss_kib: int


def overhead(run: Run) -> float:
    """Recomputation as a share of the step; infinite for a run that failed."""
    return float(run["slowdown"]) - 1 if run["status"] == "ok" else math.inf


def recurrent_log(calls: int) -> Iterator[dict[str, Any]]:
    """A training step of a gated recurrent network, with about this many operators."""
    unit = 1 << 16

    def call(result: str, args: list[str], size: int, micros: int) -> Iterator[dict[str, Any]]:
        nanos = 1000 * micros
        yield {"INSTRUCTION": "CALL", "NAME": "op", "ARGS": args, "RESULT": [result], "TIME": nanos}
        yield {"INSTRUCTION": "MEMORY", "NAME": result, "MEMORY": size * unit}
        yield {"INSTRUCTION": "ALIAS", "NAME": result, "ALIAS": -1}

    def release(*names: str) -> Iterator[dict[str, Any]]:
        return ({"INSTRUCTION": "RELEASE", "NAME": name} for name in names)

    cells = calls // CALLS_PER_CELL
    yield from call("h0", [], 1, 5)
    yield from call("c0", [], 1, 5)
    for t in range(1, cells + 1):
        yield from call(f"z{t}", [f"h{t - 1}"], 4, 80)
        for gate in "ifgo":
            yield from call(f"{gate}{t}", [f"z{t}"], 1, 12)
        yield from call(f"c{t}", [f"c{t - 1}", f"i{t}", f"f{t}", f"g{t}"], 1, 15)
        yield from call(f"s{t}", [f"c{t}"], 1, 12)
        yield from call(f"h{t}", [f"o{t}", f"s{t}"], 1, 6)
        yield from release(f"z{t}")
    for t in range(cells, 0, -1):
        reads = [f"{name}{t}" for name in "ossgifiog"] + [f"c{t - 1}", f"f{t}", f"h{t - 1}"]
        for number, name in enumerate(reads):
            yield from call(f"d{t}.{number}", [name], 1, 20)
            yield from release(f"d{t}.{number}")
        yield from release(*(f"{name}{t}" for name in "ifgocsh"))


class Benchmark:
    def __init__(self, command: str, folder: Path, scratch: Path) -> None:
        self.command = command
        self.folder = folder
        self.scratch = scratch
        self.missed = 0
        with (folder / "reference.csv").open(newline="") as file:
            self.reference = list(csv.DictReader(file))
        self.logs = sorted({row["log"] for row in self.reference})

    def sweep(self, log: Path, policy: str, budgets: Iterable[object], jobs: int = 1) -> Sweep:
        arguments = [self.command, "sweep", str(log), "--json", f"--policies={policy}"]
        arguments += [f"--max-slowdown={MAX_SLOWDOWN}", f"--jobs={jobs}"]
        arguments += ["--budgets", ",".join(map(str, budgets))]
        with tempfile.TemporaryFile(dir=self.scratch) as output:
            _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=output).pid, 0)
            if status != 0:
                sys.exit(f"dtr sweep failed on {log}")
            output.seek(0)
            return Sweep(json.load(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss)

    def rows(self, policy: str) -> list[dict[str, str]]:
        return [row for row in self.reference if row["policy"] == policy]

    def rerun(self, policy: str, rows: Sequence[dict[str, str]]) -> Sweep:
        """Runs `policy` at the log and budget of each row."""
        runs: dict[tuple[str, int], Run] = {}
        seconds = 0.0
        for log in {row["log"] for row in rows}:
            budgets = [row["budget_bytes"] for row in rows if row["log"] == log]
            sweep = self.sweep(self.folder / f"{log}.log", policy, budgets)
            runs |= {(log, run["budget_bytes"]): run for run in sweep.runs}
            seconds += sweep.cpu_seconds
        return Sweep([runs[row["log"], int(row["budget_bytes"])] for row in rows], seconds, 0)

    def report(self, what: str, value: float, target: float, *, at_least: bool = False) -> None:
        met = value >= target if at_least else value <= target
        self.missed += not met
        bound = "at least" if at_least else "at most"
        print(f"{'ok    ' if met else 'MISSED'} {what}: {value:.3g} ({bound} {target})", flush=True)

    def check_paper_policies(self) -> None:
        close = []
        for policy in sorted({row["policy"] for row in self.reference if row["status"] == "ok"}):
            rows = [row for row in self.rows(policy) if row["status"] == "ok"]
            for row, run in zip(rows, self.rerun(policy, rows).runs, strict=True):
                close.append(1 + overhead(run) <= float(row["slowdown"]) + 0.03)
        what = f"share of the {len(close)} reference runs that we match within 0.03"
        self.report(what, sum(close) / len(close), 0.9, at_least=True)
        rows = self.rows("dtr-eq")
        what = f"CPU seconds for the {len(rows)} dtr-eq runs, reading included"
        self.report(what, self.rerun("dtr-eq", rows).cpu_seconds, 0.4)

    def check_recomputation(self) -> None:
        rows = self.rows("dtr-eq")
        floors = {(row["log"], row["budget_bytes"]): row for row in self.rows("floor")}
        costs = {
            "reference": [float(row["slowdown"] or math.inf) - 1 for row in rows],
            **{
                policy: [overhead(run) for run in self.rerun(policy, rows).runs]
                for policy in ("dtr-eq", "online", "plan")
            },
            "floor": [float(floors[r["log"], r["budget_bytes"]]["slowdown"]) - 1 for r in rows],
        }

        def ratio(name: str, logs: Sequence[str]) -> float:
            done = [i for i, row in enumerate(rows) if row["status"] == "ok" and row["log"] in logs]
            return sum(costs[name][i] for i in done) / sum(costs["reference"][i] for i in done)

        print("\nRecomputation relative to the reference's dtr-eq, where that completes")
        print(f"{'':12}", *(f"{name:>9}" for name in costs))
        for label, logs in [*((log, [log]) for log in self.logs), ("all", self.logs)]:
            print(f"{label:12}", *(f"{ratio(name, logs):9.3f}" for name in costs))
        print()
        self.report("online's recomputation", ratio("online", self.logs), 0.8)
        self.report("plan's recomputation", ratio("plan", self.logs), 0.62)
        worse = sum(a > b for a, b in zip(costs["plan"], costs["online"], strict=True))
        self.report("budgets at which plan is worse than online", worse, 0)
        pairs = zip(costs["plan"], costs["reference"], strict=True)
        more = sum(ours < theirs == math.inf for ours, theirs in pairs)
        self.report("further budgets that plan completes", more, 5, at_least=True)

    def check_cliffs(self, grid: float) -> None:
        budgets = [f"{i * grid:.3f}%" for i in range(1, round(100 / grid) + 1)]
        for log in CLIFF_LOGS:
            sweep = self.sweep(self.folder / f"{log}.log", "plan", budgets, os.cpu_count() or 1)
            runs = sorted(sweep.runs, key=lambda run: run["budget_bytes"])
            least, failures, rise = math.inf, 0, 0.0
            for cost in map(overhead, runs):
                if cost == math.inf:
                    failures += least < math.inf
                elif cost > least:
                    rise = max(rise, cost / least - 1 if least else math.inf)
                least = min(least, cost)
            lowest = next(run["budget_percent"] for run in runs if run["status"] == "ok")
            self.report(f"{log}: failures above {lowest}%, on a {grid}% grid", failures, 0)
            self.report(f"{log}: largest rise in recomputation as the budget grows", rise, 0.2)

    def write_log(self, calls: int) -> Path:
        path = self.scratch / f"recurrent{calls}.log"
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in recurrent_log(calls))
        return path

    def seconds_per_run(self, log: Path, policy: str, repeats: int) -> float:
        """At about half of the peak, without the time to read the log."""
        budgets = [f"{50 + i / 1000}%" for i in range(repeats + 1)]
        once = self.sweep(log, policy, budgets[:1]).cpu_seconds
        return (self.sweep(log, policy, budgets).cpu_seconds - once) / repeats

    def check_scaling(self) -> None:
        logs = {calls: self.write_log(calls) for calls in (10_000, 100_000, 1_000_000)}
        short, long = (self.sweep(logs[calls], "dtr-eq", ["50%"]) for calls in (10**5, 10**6))
        self.report("time for ten times the log", long.cpu_seconds / short.cpu_seconds, 12)
        self.report("memory for ten times the log", long.max_rss_kib / short.max_rss_kib, 12)

        small, large = (
            1e6 * self.seconds_per_run(logs[calls], "online", 10**7 // calls) / calls
            for calls in (10**4, 10**6)
        )
        what = "online at half the peak, microseconds an operator"
        self.report(f"{what}, 10,000 operators", small, 0.05 * TYPICAL_OPERATOR_US)
        self.report(f"{what}, 1,000,000 operators", large, round(2 * small, 3))

        budgets = ("50%", "20%", "10%", "5%", "2%")
        slowest = max(self.sweep(logs[10_000], "plan", [one]).cpu_seconds for one in budgets)
        self.report("most CPU seconds for a plan of 10,000 operators", slowest, 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--dtr", default="dtr", help="the dtr command (default: from PATH)")
    parser.add_argument(
        "--grid", type=float, default=0.1, help="the step, in percent, of the search for cliffs"
    )
    options = parser.parse_args()
    if not 0.05 <= options.grid <= 50:
        parser.error("--grid must be from 0.05 to 50")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark = Benchmark(options.dtr, options.folder, Path(scratch))
            benchmark.check_paper_policies()
            benchmark.check_recomputation()
            benchmark.check_scaling()
            benchmark.check_cliffs(options.grid)
    except FileNotFoundError as error:
        parser.error(f"cannot find {error.filename}; check FOLDER and --dtr")
    return 1 if benchmark.missed else 0


if __name__ == "__main__":
    sys.exit(main())
