"""run.explain(), and what a refusal, a warning and the report say."""

import gc
import json
import pickle
import re
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ACTIVATION, ROWS, WIDTH, batch, budget, dtr_command, loss_of, network, room_for
from torch import nn

import torch_dtr as dtr
from models import build

WEIGHTS = 8 * WIDTH * (WIDTH + 1) * 4


class TakesAddress(nn.Module):
    def forward(self, x):
        x.data_ptr()
        return x.sin()


@pytest.fixture
def leftovers():
    """By kind, as libraries keep the models of earlier tests alive."""
    gc.collect()
    with budget(None) as run:
        batch().sin()
    return run.explain().to_dict()["by_kind"]


def kinds_beyond(leftovers, run):
    kinds = run.explain().to_dict()["by_kind"]
    return {kind: kinds[kind] - leftovers[kind] for kind in kinds}


def step(model):
    model.zero_grad()
    loss_of(model(batch())).backward()


def test_the_peak_by_kind_module_and_reason(leftovers):
    model = network(8, TakesAddress)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model)
    optimizer.step()
    with budget(None) as run:
        loss_of(model(batch())).backward()
    found = json.loads(json.dumps(run.explain().to_dict()))
    assert sum(found["by_kind"].values()) == found["peak_bytes"] == run.stats.peak_bytes
    kinds = kinds_beyond(leftovers, run)
    assert (kinds["weights"], kinds["optimizer state"]) == (WEIGHTS, 2 * WEIGHTS)
    assert WEIGHTS <= kinds["gradients"] <= WEIGHTS + 4 * ACTIVATION
    assert found["by_reason"]["address taken"] == 8 * ACTIVATION
    stayed = [h for h in found["holdings"] if h["reason"] == "address taken"]
    assert {(h["module"], h["module_class"]) for h in stayed} == {
        (f"{block}.1", "TakesAddress") for block in range(8)
    }
    assert "address taken, in *.1 (TakesAddress)" in str(run.explain())


def test_recomputation_by_module():
    model = network()
    with budget(room_for(9)) as run:
        step(model)
    recomputed = run.explain().to_dict()["recomputed"]
    assert sum(row["operators"] for row in recomputed) == run.stats.recomputed_ops > 0
    assert {row["module_class"] for row in recomputed} >= {"Linear", "Tanh"}


def test_a_remedy_can_be_pasted():
    define = torch.library.custom_op(
        "remedied::sine", mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    sine = define(lambda x: x.sin())

    def reasons():
        with budget(None) as run:
            results = [sine(batch()) for _ in range(4)]
        del results
        return [h for h in run.explain().to_dict()["holdings"] if h["reason"]]

    (holding,) = reasons()
    assert (holding["reason"], holding["bytes"]) == ("custom operator", 4 * ACTIVATION)
    exec(holding["remedy"].rpartition(": ")[2], {"dtr": dtr})
    assert reasons() == []


def test_a_refusal_and_a_warning_name_the_cause():
    model = network(8, TakesAddress)
    with pytest.raises(dtr.BudgetExceeded, match="TakesAddress") as raised, budget(room_for(6)):
        step(model)
    found = pickle.loads(pickle.dumps(raised.value)).explanation.to_dict()
    assert found["requested_bytes"] == ACTIVATION
    assert found["by_reason"]["address taken"] >= 3 * ACTIVATION
    del raised
    with pytest.warns(UserWarning, match="TakesAddress"), budget(room_for(6), strict=False):
        step(model)
    assert dtr.BudgetExceeded("made by hand").explanation is None


@pytest.mark.parametrize("name", ["gpt2", "resnet50", "lstm"])
def test_a_refusal_suggests_a_limit_that_works(name):
    workload = build(name, "tiny")
    data = workload.batch()
    with pytest.raises(dtr.BudgetExceeded) as raised, budget(room_for(2)):
        workload.step(data)
    suggested = re.search(r'Raise the limit to "(\w+)"', str(raised.value))[1]
    expected = raised.value.explanation.to_dict()["suggested_limit_bytes"]
    del raised
    with budget(suggested) as run:
        for _ in range(2):
            workload.step(data)
    assert run.stats.limit_bytes == expected
    with budget(None) as unlimited:
        workload.step(data)
    assert expected < 2 * unlimited.stats.peak_bytes


def test_a_large_embedding_does_not_inflate_the_suggestion():
    model = nn.Sequential(nn.Embedding(2**16, WIDTH), network(8))
    model[0].requires_grad_(False)
    tokens = torch.zeros(ROWS, dtype=torch.long)
    with budget(None) as unlimited:
        loss_of(model(tokens)).backward()
    model.zero_grad()
    with pytest.raises(dtr.BudgetExceeded) as raised, budget(room_for(1)):
        loss_of(model(tokens)).backward()
    suggested = raised.value.explanation.to_dict()["suggested_limit_bytes"]
    assert suggested < 1.5 * unlimited.stats.peak_bytes


def test_state_that_an_optimizer_makes_around_a_closure_is_its_state(leftovers):
    model = network(8)
    optimizer = torch.optim.AdamW(model.parameters())
    with budget(None):
        optimizer.step(lambda: step(model))
    with budget(None) as run:
        optimizer.step(lambda: step(model))
    state = kinds_beyond(leftovers, run)["optimizer state"]
    assert state == pytest.approx(2 * WEIGHTS, rel=0.01)


class Unhashable(nn.Linear):
    def __eq__(self, other):
        return self is other

    __hash__ = None


class HidesParameters(nn.Linear):
    def parameters(self):
        raise NotImplementedError

    named_modules = parameters


def scripted(*sizes):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(nn.Linear(*sizes))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("make", [Unhashable, HidesParameters, scripted])
def test_any_module_that_runs_can_be_named(make, leftovers):
    layer = make(WIDTH, WIDTH)
    with budget(None) as run:
        loss_of(layer(batch())).backward()
    assert kinds_beyond(leftovers, run)["weights"] == WEIGHTS // 8


def test_the_report_explains_and_keeps_names_as_text(tmp_path):
    log, page = tmp_path / "step.log", tmp_path / "page.html"
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>", network(8, TakesAddress))
    with budget(None, log=log):
        step(model)
    subprocess.run([dtr_command(), "report", log, "-o", page, "--policies=auto"], check=True)
    text = page.read_text()
    for words in ("address taken", "TakesAddress", "allow_replay", "&lt;script&gt;", "weights"):
        assert words in text
    assert "<script" not in text


def test_threads_may_make_the_first_call_of_one_model_together():
    def call(model, barrier):
        barrier.wait()
        return model(x)

    x = torch.ones(1)
    with budget(None), ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            model = nn.Linear(1, 1)
            model.unused = nn.ModuleList(nn.Identity() for _ in range(3000))
            barrier = threading.Barrier(4)
            calls = [pool.submit(call, model, barrier) for _ in range(4)]
            assert all(torch.equal(one.result(), model(x)) for one in calls)


def test_naming_modules_leaves_no_trace_and_does_not_disturb_the_compiler(quick_compiler):
    class Layer(nn.Linear):
        def __call__(self, x):  # As Hugging Face's layers do.
            return super().__call__(x)

    code = nn.Module.__call__.__code__
    compiled = torch.compile(nn.Sequential(Layer(WIDTH, WIDTH)), backend="eager", fullgraph=True)
    with warnings.catch_warnings(), budget(None):
        warnings.simplefilter("error", UserWarning)
        compiled(batch())
    assert nn.Module.__call__.__code__ is code
