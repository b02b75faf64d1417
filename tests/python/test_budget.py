"""The interface of budgets: limits, options, statistics and errors."""

import gc
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import (
    ACTIVATION,
    POLICIES,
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


def step(model, x):
    model.zero_grad()
    loss_of(model(x)).backward()
    return [grad.clone() for grad in gradients(model)]


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_is_exact_over_repeated_steps(policy):
    def program(scope):
        model, x = network(), batch()
        for _ in range(5):
            with scope():
                result = step(model, x)
        return result

    assert_exact(program, policy=policy)


@pytest.mark.parametrize(
    ("limit", "size"),
    [("2GiB", 2 << 30), ("1512 MB", 1_512_000_000), ("1.5g", 3 << 29), (2e9, 2 * 10**9)],
)
def test_limits_are_read_with_their_units(limit, size):
    with budget(limit) as run:
        assert run.stats.limit_bytes == size


def test_the_automatic_limit_is_above_what_is_in_use():
    with budget("auto") as run:
        assert dtr.memory_allocated() < run.stats.limit_bytes < 2**50


def test_a_percentage_is_of_all_of_the_devices_memory():
    def limit_of(share, **options):
        with dtr.budget(share, **options) as run:
            return run.stats.limit_bytes

    whole = limit_of("100%", device="cpu")
    assert limit_of("auto", device="cpu") < whole < 2**50
    assert limit_of(" 62.5 %", device="cpu") == int(whole * 0.625)
    assert limit_of("50%", device="meta") == limit_of("auto", device="meta") // 2
    with pytest.raises(ValueError, match="offload_limit"):
        dtr.budget(None, offload_limit="50%")


@pytest.mark.parametrize(
    "limit",
    [-1, "-1GiB", "", "lots", "0%", "101%", "%", "5%%", 0.5, True, float("nan"), [1], 2**70],
)
def test_a_bad_limit_lists_the_accepted_forms(limit):
    with pytest.raises(ValueError, match=r"2GiB.*'auto'.*None"):
        dtr.budget(limit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "best"}, "dtr-eq"),
        ({"policy": 3}, "dtr-eq"),
        ({"profile": "abacus"}, "h100-80gb"),
        ({"max_slowdown": 0.5}, "at least 1"),
        ({"min_bytes": -1}, "negative"),
        ({"device": "toaster"}, "not a device"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_a_bad_option_says_what_is_accepted(options, message):
    with pytest.raises(ValueError, match=message):
        dtr.budget("1GiB", **options)


def test_without_a_limit_the_peak_is_the_plain_one_and_nothing_is_evicted():
    model, x = network(), batch()
    before = dtr.memory_allocated("cpu")
    with budget(None) as run:
        output = model(x)
        assert dtr.memory_allocated() == before + 16 * ACTIVATION
    assert run.stats.peak_bytes == before + 17 * ACTIVATION
    assert run.stats.evictions == run.stats.recomputed_ops == 0
    del output
    assert dtr.memory_allocated("cpu") == before


def test_statistics_print_as_a_table():
    model, x = network(), batch()
    with budget(room_for(8)) as run:
        step(model, x)
    stats = run.stats
    assert min(stats.compute_seconds, stats.recompute_seconds, stats.search_seconds) > 0
    assert f"{stats.recomputed_ops}\n" in str(stats)
    assert "peak memory" in str(stats)


def test_a_decorated_function_runs_under_the_budget_each_time():
    model, x = network(), batch()
    scope = budget(room_for(9))
    limited = scope(step)
    for _ in range(2):
        limited(model, x)
        assert scope.stats.recomputed_ops > 0


def test_an_inner_budget_inherits_options_and_gives_the_limit_back():
    model, x = network(), batch()
    with budget(room_for(40), strict=False) as outer:
        with pytest.warns(UserWarning, match="strict=False"), dtr.budget(1) as inner:
            step(model, x)
        recomputed = outer.stats.recomputed_ops
        step(model, x)
    assert outer.stats.recomputed_ops == recomputed == inner.stats.recomputed_ops > 0
    assert outer.stats.peak_bytes > inner.stats.peak_bytes


def test_the_limit_can_change_between_steps():
    model, x = network(), batch()
    want = step(model, x)
    counts = []
    for activations in (9, 40, 12, 9):
        run = dtr.set_memory_budget(room_for(activations), device="cpu")
        assert_same_bits(step(model, x), want)
        assert run.stats.peak_bytes <= run.stats.limit_bytes
        counts.append(run.stats.recomputed_ops)
    dtr.unset_memory_budget()
    assert counts[0] > counts[2] > counts[1] == 0
    assert not dtr.is_checkpoint(x.sin())


def test_backward_after_the_block_stays_within_the_limit():
    model, x = network(), batch()
    want = step(model, x)
    model.zero_grad()
    with budget(room_for(8)) as run:
        loss = loss_of(model(x))
    loss.backward()
    assert_same_bits(gradients(model), want)
    assert run.stats.recomputed_ops > 0
    assert run.stats.peak_bytes <= run.stats.limit_bytes


def test_code_after_the_block_is_not_refused_memory():
    model, x = network(), batch()
    with budget(room_for(8)) as run:
        output = model(x)
    large = torch.ones(100 * ACTIVATION) + 1
    assert not dtr.is_checkpoint(large)
    assert_same_bits(output, model(x))
    assert run.stats.peak_bytes <= run.stats.limit_bytes


def test_a_cached_tensor_does_not_bring_an_old_limit_into_later_training():
    model, x = network(), batch()
    with budget(room_for(8)):
        table = x.cos()
    loss_of(model(x.repeat(20, 1)).view(20, *x.shape) * table).backward()
    assert_same_bits(table, x.cos())


def test_budgets_and_statistics_can_be_pickled():
    scope, x = budget("1GiB", policy="lru"), batch()
    with scope as run:
        x.sin()
        twin = pickle.loads(pickle.dumps(scope))
    assert str(pickle.loads(pickle.dumps(run.stats))) == str(run.stats)
    with twin as run:
        assert run.stats.limit_bytes == 1 << 30


def test_decorating_a_generator_is_refused():
    with pytest.raises(TypeError, match="inside it"):
        budget(None)(lambda: (yield))


def test_an_impossible_limit_raises_and_loses_nothing():
    model, x = network(), batch()
    want = step(model, x)
    with pytest.raises(dtr.BudgetExceeded) as raised, budget(room_for(3.5)):
        early = model[:2](x)
        loss_of(model[2:](early)).backward()
    assert isinstance(raised.value, torch.OutOfMemoryError)
    assert raised.match(r"aten::.* needs .* the limit is .* cannot be recomputed.*Raise the limit")
    assert_same_bits(early, model[:2](x))
    with budget(room_for(10)) as run:
        assert_same_bits(step(model, x), want)
    assert run.stats.recomputed_ops > 0


def test_a_new_tensor_above_the_limit_is_refused():
    with budget(room_for(1)), pytest.raises(dtr.BudgetExceeded, match="a new tensor needs"):
        torch.empty(ACTIVATION)


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x.sum()


def test_thrashing_is_refused():
    x, length = batch().requires_grad_(), 3000
    with (
        pytest.raises(dtr.BudgetExceeded, match="thrashing"),
        budget(room_for(5.5), policy="lru") as run,
    ):
        chain(x, length).backward()
    assert run.stats.recomputed_ops < length**2 / 20


def test_a_lenient_budget_warns_once_and_does_not_thrash():
    x, length = batch().requires_grad_(), 300
    (want,) = torch.autograd.grad(chain(x, length), x)
    plain_peak = room_for(length)
    with warnings.catch_warnings(record=True) as caught, budget(1, strict=False) as run:
        warnings.simplefilter("always")
        (got,) = torch.autograd.grad(chain(x, length), x)
    assert_same_bits(got, want)
    assert len(caught) == 1
    assert run.stats.overshoots > 0
    assert 0 < run.stats.recomputed_ops < 10 * length
    assert plain_peak - run.stats.peak_bytes > length * ACTIVATION / 2


def test_borrowed_memory_counts_from_its_first_read_until_it_is_gone():
    gc.collect()
    before = dtr.memory_allocated("cpu")
    borrowed = torch.from_numpy(np.ones(1000, np.float32))
    with budget(None):
        assert dtr.memory_allocated() == before
        borrowed.sum()
        assert dtr.memory_allocated() == before + 4000
        del borrowed
        assert dtr.memory_allocated() == before


def test_tensors_older_than_the_import_count_from_their_first_read():
    run_python(
        "-c",
        "import torch; old = torch.ones(1000); import torch_dtr as dtr\n"
        "with dtr.budget(None, device='cpu'):\n"
        "    old.sum(); assert dtr.memory_allocated() == 4000\n"
        "    del old; assert dtr.memory_allocated() == 0",
    )


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the default is the accelerator")
def test_the_default_device_is_the_cpu_also_after_fake_tensors():
    x = batch()
    with torch._subclasses.FakeTensorMode():
        pass
    with dtr.budget(None):
        assert dtr.is_checkpoint(x.sin())


def test_tensors_on_other_devices_pass_through():
    with budget(room_for(0)):
        result = torch.ones(ACTIVATION, device="meta").sin()
    assert not dtr.is_checkpoint(result)


def test_memory_and_history_are_flat_over_steps():
    model = network(4)
    optimizer = torch.optim.Adam(model.parameters())
    state, sizes = batch(), []
    with budget(room_for(12)):
        for _ in range(30):
            output = model(batch() + state)
            loss_of(output).backward()
            optimizer.step()
            optimizer.zero_grad()
            state = output.detach()
            sizes.append((dtr.memory_allocated(), testing.history_size()))
    assert max(sizes[15:]) <= max(sizes[:15])


def test_the_command_line_runs_an_unedited_script(tmp_path):
    (tmp_path / "sibling.py").write_text("DEPTH = 40")
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch, sibling\n"
        "h = x = torch.full((1 << 16,), float(sys.argv[2]), requires_grad=True)\n"
        "for _ in range(sibling.DEPTH): h = h.sin()\n"
        "h.sum().backward()\n"
        "print(__name__, type(__builtins__), sys.argv[1:], x.grad.sum().item())\n"
        "sys.exit(3)"
    )
    plain = run_python(script, "--log", "0.5", check=False)
    log = tmp_path / "step.log"
    options = ["--budget", "4MiB", "--device", "cpu", "--log", log]
    limited = run_python("-m", "torch_dtr", *options, script, "--log", "0.5", check=False)
    assert (limited.returncode, limited.stdout) == (3, plain.stdout)
    (row,) = (line for line in limited.stderr.splitlines() if "recomputed" in line)
    assert int(row.split()[-1]) > 0
    assert "aten::sin" in log.read_text()


def test_the_command_line_explains_a_bad_budget():
    done = run_python("-m", "torch_dtr", "--budget", "much", __file__, check=False)
    assert done.returncode == 2
    assert "2GiB" in done.stderr


def test_another_torch_gives_an_import_error_with_the_rebuild_command():
    done = run_python(
        "-c", "import torch; torch.__version__ = '2.1.0'; import torch_dtr", check=False
    )
    assert "ImportError" in done.stderr
    assert "2.1.0" in done.stderr
    assert "--no-build-isolation" in done.stderr


def test_the_limit_holds_for_the_resident_memory_of_the_process():
    run_script(
        """
        def kibibytes(name):
            return int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])

        def step():
            h = x
            for _ in range(40):
                h = h.sin()
            torch.autograd.grad(h.sum(), x)

        x, room = torch.ones(1 << 20, requires_grad=True), 48 << 20
        with budget(dtr.memory_allocated("cpu") + room) as run:
            step()
            Path("/proc/self/clear_refs").write_text("5")
            before = kibibytes("VmRSS")
            step()
        assert run.stats.recomputed_ops > 0
        assert (kibibytes("VmHWM") - before) * 1024 < room * 1.03
        """,
        env={**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"},
    )


@pytest.mark.parametrize(("policy", "planned"), [("plan", 1), ("online", 0)])
def test_steps_that_follow_a_plan_are_counted(policy, planned):
    # The meta device's costs are fixed, so whether a plan pays does not depend on timing.
    model, x = network(depth=30).to("meta"), batch().to("meta")
    limit, counts = dtr.memory_allocated("meta") + 12 * x.nbytes, []
    for layers in (model, model, model, model, model[:20]):
        with dtr.budget(limit, device="meta", policy=policy) as run:
            loss_of(layers(x)).backward()
            model.zero_grad()
        assert run.stats.recomputed_ops > 0
        counts.append(run.stats.planned_steps)
    assert counts[0] == counts[-1] == 0  # Never seen before.
    assert counts[-2] == planned


def test_statistics_that_an_earlier_release_pickled_still_load():
    stats = dtr.Stats.__new__(dtr.Stats)
    stats.__setstate__(((100, 90, 3, 2, 0, 0, 0.5, 0.25, 0.125),))
    assert (stats.limit_bytes, stats.search_seconds, stats.cache_flushes) == (100, 0.125, 0)
