"""Where steps begin and end, and that thrashing is reported only when it is true."""

import json
import math
import time

import pytest
import torch
from support import ROWS, WIDTH, batch, budget, loss_of, network

import torch_dtr as dtr

META_ROWS = 1 << 26  # So that the estimated costs pass the least time that counts as thrashing.


def count_steps(log):
    return sum(json.loads(line).get("EVENT") == "step" for line in log.read_text().splitlines())


def test_frozen_layers_belong_to_the_step_that_they_begin(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(8, WIDTH).requires_grad_(False), network(2))
    with budget(None, log=tmp_path / "log"):
        for _ in range(3):
            loss = loss_of(model(torch.zeros(ROWS, dtype=torch.long)))
            loss.backward()
            loss.item()
    records = map(json.loads, (tmp_path / "log").read_text().splitlines())
    names = [record.get("EVENT") or record.get("NAME") for record in records]
    assert [name for name in names if name in ("step", "aten::embedding")] == [
        "step",
        "aten::embedding",
    ] * 3


def test_a_frozen_metric_does_not_get_a_hand_written_update_recorded():
    model, metric = network(2), network(1).requires_grad_(False)
    with budget(None):
        loss_of(model(batch())).backward()
        metric(batch())
        with torch.no_grad():
            momenta = [0.1 * weight.grad for weight in model.parameters()]
        assert not any(map(dtr.is_checkpoint, momenta))


def plain(model, x):
    loss_of(model(x)).backward()


def gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (loss_of(output) + slope.square().mean()).backward()


def two_losses(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    loss_of(output).backward(retain_graph=True)


def gan(model, x):
    fake = model[:-1](x)
    model[-1](fake.detach()).mean().backward()
    model[-1](fake).mean().backward()


@pytest.mark.parametrize("iteration", [plain, gradient_penalty, two_losses])
def test_each_iteration_is_one_step(iteration, tmp_path):
    model, x = network(3), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with budget(None, log=tmp_path / "log"):
        for _ in range(3):
            iteration(model, x)
            optimizer.step()
    assert count_steps(tmp_path / "log") == 3


def test_a_write_under_no_grad_is_recorded_like_its_functional_form():
    x = batch()
    with budget(None), torch.no_grad():
        h = x.sin()
        h += x
        assert dtr.evict(h)
        assert torch.equal(h, x.sin() + x)


def test_an_optimizer_records_nothing_though_its_gradients_are_from_before_the_budget():
    weight = torch.nn.Parameter(batch())
    weight.grad = batch()
    optimizer = torch.optim.Adam([weight])
    with budget(None):
        optimizer.step()
        assert not any(map(dtr.is_checkpoint, optimizer.state[weight].values()))
        assert dtr.is_checkpoint(weight.detach().sin())


@pytest.mark.parametrize("iteration", [plain, gradient_penalty, gan])
def test_a_step_is_refused_only_above_its_true_slowdown(iteration):
    model = network(30).to("meta")
    x = torch.empty(META_ROWS, WIDTH, device="meta")
    activations = 34 if iteration is gradient_penalty else 4.6

    def slowdown(max_slowdown):
        model.zero_grad()
        with dtr.budget(None, device="meta"):
            x.sum(), [parameter.sum() for parameter in model.parameters()]
            limit = dtr.memory_allocated() + int(activations * x.nbytes)
        with dtr.budget(limit, device="meta", policy="lru", max_slowdown=max_slowdown) as run:
            iteration(model, x)
        return 1 + run.stats.recompute_seconds / run.stats.compute_seconds

    true = slowdown(math.inf)
    assert true > 2
    assert slowdown(true * 1.01) == pytest.approx(true)
    with pytest.raises(dtr.BudgetExceeded, match="thrashing"):
        slowdown(1 + (true - 1) / 4)


def test_a_pause_of_the_process_is_no_thrashing():
    pauses = [0.5]

    @torch.library.custom_op("dtr_steps::paused_once", mutates_args=())
    def paused_once(x: torch.Tensor) -> torch.Tensor:
        time.sleep(pauses.pop() if pauses else 0)
        return x + 1

    dtr.allow_replay(paused_once)
    x = torch.randn(ROWS, WIDTH)
    with budget(dtr.memory_allocated("cpu") + int(2.5 * x.nbytes), policy="lru") as run:
        y = paused_once(x)
        for attempt in range(20):
            torch.empty(2, ROWS, WIDTH)
            assert dtr.is_evicted(y)
            pauses += [2] if attempt == 10 else []
            y.sum()
    assert run.stats.recomputed_ops == 20
