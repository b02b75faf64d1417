"""scripts/benchmark race: one job at a tiny size, and the arithmetic on timings made up here."""

import json
import math
import sys
from dataclasses import replace

import pytest

from benchmarks.__main__ import main
from benchmarks.race import results, score
from benchmarks.race.jobs import JOBS
from benchmarks.race.methods import (
    COMPILER,
    EVERY_BLOCK,
    EVERY_SECOND_BLOCK,
    OFFLOADING,
    PLAIN,
    SELECTIVE,
    UNREACHED,
    Ours,
    methods,
)
from benchmarks.race.rounds import best
from benchmarks.race.timing import Entry, Timing, _step_count, time_entry
from harness.report import Report
from harness.workers import Failure

CRASH = Failure("crashed", "the worker died")


def timing(seconds):
    return Timing(step_seconds=seconds, kernel_seconds=seconds, peak_bytes=100)


def timings():
    """We add 0.5 of what every block adds, 2 of every second block's, and 0.125 of selective's."""
    seconds = {
        PLAIN: 1.0,
        UNREACHED: 1.09,
        EVERY_BLOCK: 1.4,
        Ours(EVERY_BLOCK): 1.2,
        OFFLOADING: 1.22,
        EVERY_SECOND_BLOCK: 1.1,
        Ours(EVERY_SECOND_BLOCK): 1.2,
        SELECTIVE: 1.8,
        Ours(SELECTIVE): 1.1,
    }
    return {method: timing(value) for method, value in seconds.items()}


def test_a_job_runs_at_each_peers_peak(tmp_path, monkeypatch, capsys):
    options = ["--jobs=resnet50", "--tiny", "--rounds=1", "--steps=2", f"--results={tmp_path}"]
    options.append(f"--plot={tmp_path}/race.svg")
    monkeypatch.setattr(sys, "argv", ["benchmarks", "race", *options])
    monkeypatch.setenv("DTR_STAND_IN_CPU_CLOCK", "1")  # So that it is unset after the test.
    main()

    assert "not a GPU" in (tmp_path / "race.svg").read_text()
    saved = json.loads((tmp_path / "race.resnet50.json").read_text())
    for text in (capsys.readouterr().out, saved["machine"]):
        assert "CUDA stand-in, no GPU, modelled times" in text
    found = dict(zip(methods(compiled=False), saved["details"], strict=True))
    assert [row for row in found.values() if "status" in row] == []
    assert found[UNREACHED]["recomputed_operators"] == 0
    for peer in (EVERY_BLOCK, EVERY_SECOND_BLOCK, SELECTIVE):
        ours = found[Ours(peer)]
        assert ours["limit_bytes"] == found[peer]["peak_bytes"] < found[PLAIN]["peak_bytes"]
        assert ours["peak_bytes"] <= ours["limit_bytes"]
        assert ours["recomputed_operators"] > 0


def test_we_do_not_run_where_the_peer_has_no_peak():
    entry = Entry(JOBS["gpt2"], Ours(SELECTIVE), steps=1, tiny=True, peaks={PLAIN: 100})
    assert time_entry(entry) == Failure("skipped", "selective failed")


def test_all_methods_get_the_same_steps_where_lengths_change():
    entries = [Entry(JOBS["lengths"], method, 14, True, {}) for method in methods(compiled=False)]
    assert {_step_count(entry) for entry in entries} == {14}


def test_the_score_is_the_geometric_mean_of_our_shares():
    assert score.score([timings()], score.MAIN_PEERS) == (pytest.approx(1), 2)
    assert score.score([timings()], score.ALL_PEERS) == (pytest.approx(0.5), 3)
    assert score.score([timings()], [COMPILER]) is None


def test_noise_makes_no_share_zero_or_infinite():
    free = timings() | {Ours(EVERY_BLOCK): timing(0.99), EVERY_SECOND_BLOCK: timing(0.99)}
    assert score.score([free], score.MAIN_PEERS) == (pytest.approx(math.sqrt(0.1 * 20)), 2)


@pytest.mark.parametrize(
    ("method", "result", "fault"),
    [
        (UNREACHED, timing(1.11), "11% slower than plain"),
        (OFFLOADING, timing(1.26), "5% slower than ours (every block)"),
        (Ours(SELECTIVE), replace(timing(1.1), limit_bytes=99), "1 bytes over the limit"),
        (SELECTIVE, replace(timing(1.8), losses_are_finite=False), "a loss is not finite"),
        (Ours(EVERY_BLOCK), CRASH, "the worker died"),
    ],
)
def test_faults(method, result, fault):
    known = {Ours(EVERY_SECOND_BLOCK): "9% slower than every second block"}
    assert score.faults(timings() | {method: result}) == known | {method: fault}


def test_a_method_keeps_its_best_round_unless_one_failed():
    assert best([timing(3), timing(1), timing(2)]) == timing(1)
    assert best([timing(1), CRASH]) == CRASH


def test_the_table_shows_losses_and_failures_in_bold():
    report = Report()
    results.add_to(report, {"A job": timings() | {Ours(SELECTIVE): CRASH}})
    cells = "A job|1000 ms|1.09|1.40|1.20|1.22|1.10|**1.20**|1.80|**crashes**"
    assert list(report.rows[0].values()) == cells.split("|")
    assert report.checks[1]["measured"].startswith("1.00 over 2 pairs")
    assert [check["quantity"] for check in report.checks[2:]] == [
        "A job: ours (every second block)",
        "A job: ours (selective)",
    ]
