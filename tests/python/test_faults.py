"""Errors, interrupts, threads, forks and exits: no crash, hang, leak or lost value."""

import contextlib
import gc
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_exact,
    assert_same_bits,
    batch,
    budget,
    gradients,
    loss_of,
    network,
    room_for,
    run_python,
    run_script,
)

import torch_dtr as dtr
from torch_dtr import testing

failures = []


@torch.library.custom_op("dtr_faults::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    if failures:
        raise failures.pop()
    return x + 1


def fail(error):
    raise error


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_exception_in_a_step_leaks_nothing(kind, place):
    model, x = network(), batch()
    want = model[:2](x).detach()
    gc.collect()
    before = dtr.memory_allocated("cpu")
    with pytest.raises(kind), budget(room_for(9)) as run:
        early = model[:2](x)
        early.register_hook(lambda _: fail(kind()))
        loss = loss_of(model[2:](early))
        dtr.evict(early)
        fail(kind()) if place == "forward" else loss.backward()
    assert_same_bits(early.detach(), want)
    assert run.stats.recomputed_ops > 0
    del early, loss
    model.zero_grad()
    gc.collect()
    assert (dtr.memory_allocated("cpu"), testing.history_size()) == (before, 0)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_in_a_replay_loses_no_value(kind):
    dtr.allow_replay(fragile)
    x = batch()
    with budget(None):
        y = fragile(x.sin().mul_(2)).cos_()
        assert dtr.evict(y)
        failures.append(kind())
        with pytest.raises(kind):
            y.sum()
        assert dtr.is_evicted(y)
        assert_same_bits(y, (x.sin() * 2 + 1).cos())


def test_a_write_that_fails_halfway_leaves_what_plain_pytorch_leaves():
    def program():
        y = torch.arange(4096.0).sin()
        z = y * 2
        with pytest.raises(IndexError):
            y.index_fill_(0, torch.tensor([0, 1, 9999]), 7)
        testing.evict_all()
        return y, z

    want = program()
    with budget(None) as run:
        assert_same_bits(program(), want)
    assert run.stats.recomputed_ops > 0


def test_threads_train_at_once_under_one_limit():
    def train(seed, scope):
        generator = torch.Generator().manual_seed(seed)
        h = x = torch.randn(1024, 32, generator=generator).requires_grad_()
        with scope():
            for _ in range(5):
                h = x
                for _ in range(30):
                    h = (h * torch.empty_like(h).uniform_(generator=generator)).add_(1).sin()
                h.sum().backward()
        return x.grad

    want = [train(seed, contextlib.nullcontext) for seed in range(4)]
    scope = budget(room_for(120))
    with scope as run, ThreadPoolExecutor(4) as pool:
        got = list(pool.map(train, range(4), [lambda: scope] * 4))
    assert_same_bits(got, want)
    assert run.stats.recomputed_ops > 0
    assert run.stats.peak_bytes <= run.stats.limit_bytes


def test_threads_without_a_budget_read_evicted_tensors():
    def program(scope):
        model, x = network(), batch()
        with scope(), ThreadPoolExecutor(2) as pool:
            early = model[:2](x)
            loss = loss_of(model[2:](early))
            dtr.evict(early)
            sums = list(pool.map(lambda row: early[row].sum().item(), range(8)))
            loss.backward()
        return sums, gradients(model)

    assert_exact(program, activations=10)


def test_a_thread_that_draws_random_numbers_does_not_disturb_replays():
    stop, x = threading.Event(), batch()

    def draw():
        while not stop.is_set():
            torch.rand(1)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        with budget(None):
            for _ in range(100):
                y = torch.dropout(x, 0.5, True)
                first = y.double().sum()
                assert dtr.evict(y)
                assert y.double().sum() == first
    finally:
        stop.set()
        thread.join()


def test_a_forked_child_recomputes_with_its_parents_bits():
    torch.set_num_threads(2)
    x = torch.randn(1 << 20)
    want = (x.view(1, -1).sum(1) * x)[:5].tolist()

    def child():
        torch.set_num_threads(1)  # As a DataLoader's worker does.
        os._exit(0 if y[:5].tolist() == want and torch.ones(1 << 24).sum() > 0 else 1)

    with budget(room_for(100), min_bytes=0):
        y = x.view(1, -1).sum(1) * x
        assert dtr.evict(y)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
        assert process.exitcode == 0
        assert dtr.is_evicted(y)


def test_the_interpreter_exits_with_evicted_tensors(tmp_path):
    log = tmp_path / "open.log"
    done = run_script(
        f"""
        import atexit
        model, x = network(), batch()
        dtr.set_memory_budget(room_for(8), device="cpu", log={str(log)!r})
        early = model[:2](x)
        loss = loss_of(model[2:](early))
        assert dtr.evict(early)
        cycle = [loss]; cycle.append(cycle)
        atexit.register(lambda: print(torch.equal(early, model[:2](x))))
        """
    )
    assert (done.stdout, done.stderr) == ("True\n", "")
    assert log.read_text().count("aten::tanh") == 18


def test_real_interrupts_at_any_moment():
    run_script(
        """
        import signal
        model, x = network(), batch()
        want = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(1, 60):
            try:
                with budget(room_for(9)):
                    signal.setitimer(signal.ITIMER_REAL, delay * 1e-4)
                    while True:
                        loss_of(model(x)).backward()
            except KeyboardInterrupt:
                model.zero_grad()
        with budget(room_for(9)) as run:
            loss_of(model(x)).backward()
        assert_same_bits(gradients(model), want)
        assert run.stats.recomputed_ops > 0 and not dtr.is_checkpoint(x.sin())
        """
    )


def test_an_allocation_that_fails_neither_counts_nor_lifts_a_lenient_limit():
    model, x = network(), batch()
    with budget(room_for(9), strict=False) as run:
        with pytest.warns(UserWarning, match="Going over"), pytest.raises(RuntimeError):
            torch.empty(1 << 50).size()
        loss_of(model(x)).backward()
    assert run.stats.peak_bytes <= run.stats.limit_bytes
    assert run.stats.recomputed_ops > 0


def test_a_late_backward_pass_over_the_limit_names_a_real_request():
    model, x = network(), batch()
    with budget(room_for(9)):
        early = model[:2](x)
        loss = early.sum()
        dtr.evict(early)
    ballast = [batch() for _ in range(12)]
    with pytest.raises(dtr.BudgetExceeded, match=r"needs [1-9]"):
        loss.backward()
    del ballast


def test_an_inner_evict_everything_leaves_the_outer_one_on():
    with testing.evict_everything(device="cpu"):
        with testing.evict_everything(device="cpu"):
            pass
        assert dtr.is_evicted(torch.ones(8).sin())
    with budget(None):
        assert not dtr.is_evicted(batch().sin())


def test_a_log_moves_away_from_a_full_disk(tmp_path):
    with budget(None, log="/dev/full"):
        with pytest.raises(OSError, match="/dev/full"):
            dtr.new_log(tmp_path / "step.log")
        batch().sin()
    assert "aten::sin" in (tmp_path / "step.log").read_text()


@pytest.mark.parametrize("ending", ["", "raise SystemExit(0)"])
def test_the_launcher_fails_if_its_log_was_cut_short(tmp_path, ending):
    script = tmp_path / "train.py"
    script.write_text(f"import torch\ntorch.ones(5000).sin()\n{ending}")
    done = run_python("-m", "torch_dtr", "--budget=1GiB", "--log=/dev/full", script, check=False)
    assert done.returncode == 1
    assert "cannot write the log /dev/full" in done.stderr
    assert "Traceback" not in done.stderr
