"""What scripts/gpu-check does when it lacks something, or time, and how parts are chosen."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.report import Report
from tools.gpu_check import race
from tools.gpu_check.__main__ import Check, choose
from tools.gpu_check.parts import JOBS, parts

ROOT = Path(__file__).parents[2]


def test_what_the_deadline_cuts_off_is_not_measured(tmp_path):
    check, (first, *pending) = Check("cuda", seconds=0), parts("cuda")
    check.run_tests()
    check.run_part(first)
    check.save(tmp_path / "results.json", pending)

    checks = json.loads((tmp_path / "results.json").read_text())["checks"]
    assert [row["quantity"] for row in checks] == ["tests", *(p.name for p in parts("cuda"))]
    assert {row["verdict"] for row in checks} == {"not measured"}
    assert not check.complete


def test_the_race_can_run_alone():
    runs_tests, chosen = choose("cuda", ["race"], ["vit"])
    assert not runs_tests
    assert [part.name for part in chosen] == ["race, vit", "race bits, vit"]
    assert len(choose("cuda", ["race"], ["all"])[1]) == 2 * len(JOBS)
    with pytest.raises(SystemExit, match=r"--parts takes tests, .*race.* not 'rase'"):
        choose("cuda", ["rase"], ["vit"])
    with pytest.raises(SystemExit, match=r"--race-jobs takes llama, .* not 'bert'"):
        choose("cuda", [], ["bert"])


@pytest.mark.parametrize("measure", [race.times, race.bits])
def test_a_job_whose_library_is_missing_is_not_measured(measure):
    report = Report()
    measure(replace(JOBS["lora"], libraries=("no_such_library",)), report)
    assert [(row["measured"], row["verdict"]) for row in report.checks] == [
        ("needs no_such_library", "not measured")
    ]


def test_all_missing_prerequisites_are_named_before_a_build(tmp_path):
    for module in ("torch", "torchvision", "transformers"):
        (tmp_path / f"{module}.py").write_text("raise ImportError('broken')")
    settings = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "CXX": "no-such-compiler"}
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", "--build", tmp_path / "build"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    for missing in ("a C++20 compiler", "torch,", "torchvision,", "transformers,", "a GPU"):
        assert f"- {missing}" in done.stderr
    assert not (tmp_path / "build").exists()
