"""Logs of real runs, and what the simulator makes of them."""

import json
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, WIDTH, batch, budget, dtr_command, loss_of, network, room_for
from torch import nn

import torch_dtr as dtr


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def names(path):
    return [r["NAME"] for r in records(path) if r["INSTRUCTION"] in ("CALL", "MUTATE")]


def simulate(path, *options, check=True):
    command = [dtr_command(), "simulate", path, "--json", *map(str, options)]
    return json.loads(subprocess.run(command, capture_output=True, check=check).stdout)


def train(steps):
    torch.manual_seed(0)
    model = network(
        12, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True), nn.Dropout(0.1))
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def run():
        for _ in range(steps):
            output = model(batch() * 2 + torch.tensor(0.5))
            F.cross_entropy(output, torch.arange(ROWS) % WIDTH).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


@pytest.mark.parametrize("policy", ["auto", "online", "plan", "dtr-eq", "lru", "random"])
def test_the_simulator_reproduces_the_run(tmp_path, policy):
    assert_reproduced(train(5), tmp_path / "run.log", policy, activations=20)


def test_the_simulator_reproduces_a_run_whose_history_is_trimmed(tmp_path):
    model = network(12, lambda: nn.LayerNorm(WIDTH))

    def work():
        for _ in range(4):
            h = batch()
            for layer in model:
                h = layer(h).clone()
                h.data = h.data.sign()
                h = F.dropout(h.tanh(), 0.1)
            loss_of(h).backward()

    assert_reproduced(work, tmp_path / "run.log", "online", activations=26)


def assert_reproduced(work, log, policy, activations):
    limit = room_for(activations)
    with budget(limit, policy=policy, log=log, max_slowdown=100) as run:
        work()
    result = simulate(log, "--budget", limit, "--policy", policy, "--max-slowdown", 1000)
    figures = ("evictions", "recomputed_ops", "peak_bytes")
    assert run.stats.recomputed_ops > 0
    assert [result[name] for name in figures] == [getattr(run.stats, name) for name in figures]


def test_a_log_is_the_same_trace_at_any_budget(tmp_path):
    peaks = []
    for name, activations in (("tight", 20), ("loose", 1000)):
        work = train(2)
        with budget(room_for(activations), log=tmp_path / name) as run:
            work()
        peaks.append(simulate(tmp_path / name)["peak_bytes"])
        del work
    assert names(tmp_path / "tight") == names(tmp_path / "loose")
    assert peaks == [run.stats.peak_bytes] * 2


def test_no_name_is_used_after_its_release(tmp_path):
    log, work = tmp_path / "run.log", train(1)
    with budget(None, log=log):
        work()
    live = set()
    for record in records(log):
        assert live >= set(record.get("ARGS", [])), record
        live.update(record.get("RESULT", []))
        if record["INSTRUCTION"] == "CONSTANT":
            live.add(record["NAME"])
        elif record["INSTRUCTION"] == "RELEASE":
            live.remove(record["NAME"])
    assert "aten::relu_" in names(log)


def test_uncheckpointed_inputs_are_listed_by_position(tmp_path):
    x, weight, bias = batch(), torch.randn(WIDTH, WIDTH), torch.randn(WIDTH)
    with budget(None, log=tmp_path / "log"):
        torch.addmm(bias, x.sin(), weight) * 2
    sine, product, doubled = (r for r in records(tmp_path / "log") if r["INSTRUCTION"] == "CALL")
    assert (product["ARGS"], product["CONSTANTS"]) == (sine["RESULT"], [0, 2])
    assert (doubled["ARGS"], doubled["CONSTANTS"]) == (product["RESULT"], [1])


def test_a_log_is_complete_after_an_exception(tmp_path):
    model, x = network(), batch()
    with pytest.raises(dtr.BudgetExceeded), budget(room_for(3.5), log=tmp_path / "log"):
        loss_of(model(x)).backward()
    assert names(tmp_path / "log").count("aten::tanh") == 16
    assert simulate(tmp_path / "log")["status"] == "ok"


def test_new_log_and_annotations(tmp_path):
    x = batch()
    dtr.new_log(tmp_path / "first")
    with budget(None):
        y = x.sin()
        dtr.annotate_log('a "mark"\n')
        dtr.new_log(tmp_path / "second")
        y.cos_()
    assert 'a "mark"\n' in [r.get("ANNOTATION") for r in records(tmp_path / "first")]
    assert (names(tmp_path / "first"), names(tmp_path / "second")) == (
        ["aten::sin"],
        ["aten::cos_"],
    )
    assert simulate(tmp_path / "second")["status"] == "ok"


def test_a_failed_new_log_can_be_tried_again(tmp_path):
    x = batch()
    with budget(None, log=tmp_path / "first"):
        with budget(None):
            with pytest.raises(OSError, match="cannot create the log"):
                dtr.new_log(tmp_path / "absent" / "second")
            dtr.new_log(tmp_path / "second")
        x.sin()
    assert names(tmp_path / "second") == ["aten::sin"]


def test_a_failed_new_log_hides_no_failed_write(tmp_path):
    with (
        pytest.raises(OSError, match="cannot write the log"),
        budget(None, log="/dev/full"),
        pytest.raises(OSError, match="cannot create the log"),
    ):
        dtr.new_log(tmp_path / "absent" / "log")


def test_an_outer_log_goes_on_through_inner_budgets(tmp_path):
    x = batch()
    with budget(None, log=tmp_path / "outer"):
        y = x.sin()
        with budget(None, log=tmp_path / "inner"):
            y = y.cos()
        y.tan()
    assert names(tmp_path / "outer") == ["aten::sin", "aten::cos", "aten::tan"]
    assert names(tmp_path / "inner") == ["aten::cos"]


def test_a_log_that_cannot_be_written_is_an_error(tmp_path):
    x = batch()
    with (
        pytest.raises(FileNotFoundError, match="missing"),
        budget(None, log=tmp_path / "missing/log"),
    ):
        pass
    assert not dtr.is_checkpoint(x.sin())
    with pytest.raises((OSError, RuntimeError), match="/dev/full"), budget(None, log="/dev/full"):
        x.sin()
