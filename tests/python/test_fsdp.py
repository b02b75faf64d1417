"""Recomputation inside FSDP2's own gathers, on two ranks."""

import json
import subprocess

import pytest
import torch
from ranks import RANKS, torchrun
from support import dtr_command

if not torch.distributed.is_available():
    pytest.skip("needs gloo", allow_module_level=True)

from fsdp_worker import PROGRAMS, TOKENS, UNLIMITED


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def reports(folder):
    return torchrun("fsdp_worker.py", "fsdp", folder)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_bits_and_collectives_with_everything_evicted(reports, name):
    for report in reports:
        found = report["programs"][name]
        assert found["ours"] == found["plain"]
        assert found["recomputed_ops"] > 0


@pytest.mark.parametrize("tokens", TOKENS)
def test_from_the_plain_peak_down_to_checkpoints(reports, tokens):
    for report in reports:
        plain, unlimited, limited = report["peaks"][str(tokens)].values()
        assert unlimited["bits"] == limited["bits"] == plain["bits"]
        assert unlimited["growth"] <= plain["growth"]
        assert limited["growth"] <= limited["room"]
        assert limited["recomputed_ops"] > 0


@pytest.mark.parametrize("name", UNLIMITED)
def test_no_limit_holds_nothing_extra(reports, name):
    for report in reports:
        plain, unlimited = report["unlimited"][name].values()
        assert unlimited["bits"] == plain["bits"]
        assert unlimited["growth"] <= plain["growth"]


def test_plans_are_followed_under_strict_limits(reports):
    for report in reports:
        plain, limited, history = report["training"].values()
        assert limited["bits"] == plain["bits"]
        assert limited["growth"] <= limited["room"]
        assert limited["recomputed_ops"] > 0
        assert limited["planned_steps"] > 0
        assert history == 0


@pytest.mark.parametrize("rank", RANKS)
def test_a_simulation_repeats_the_run(reports, folder, rank):
    run = reports[rank]["training"]["limited"]
    command = [dtr_command(), "simulate", folder / f"training.{rank}.log", "--json"]
    output = subprocess.check_output([*command, "--policy=plan", f"--budget={run['limit']}"])
    assert json.loads(output)["recomputed_ops"] == run["recomputed_ops"]


def test_unknown_internals_cost_one_warning(reports):
    for report in reports:
        found = report["unknown"]
        assert found["ours"] == found["plain"]
        assert found["recomputed_ops"] > 0
        (warning,) = found["warnings"]
        assert "blocks that FSDP2 shards: this version is not understood" in warning


def test_weights_that_change_before_backward_never_give_other_bits(reports):
    for report in reports:
        plain, with_room, evicted = report["changed"]
        assert with_room == plain
        assert "have changed since the forward pass" in evicted
