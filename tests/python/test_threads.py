"""Threads and asyncio tasks: nobody waits for a replay, and weights may be shared."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, batch, budget, loss_of, network, room_for, run_script

import torch_dtr as dtr

errands = []


@torch.library.custom_op("dtr_threads::with_worker", mutates_args=())
def with_worker(x: torch.Tensor) -> torch.Tensor:
    """Waits for a thread of its own, if it has an errand for one."""
    if errands:
        pool = ThreadPoolExecutor(1)
        pool.submit(errands.pop()).result(timeout=30)
        pool.shutdown()
    return x + 1


def train_a_little():
    with budget(room_for(30)):
        loss_of(network(40)(batch())).backward()


ERRANDS = {
    "takes the address of a weight": lambda t: t["weight"].numpy(),
    "drops a tensor": lambda t: t.pop("other"),
    "reads an evicted tensor": lambda t: t["reader"].sum(),
    "reads an evicted random tensor": lambda t: t["noise"].sum(),
    "reads the result that is being recomputed": lambda t: t["y"].sum(),
    "takes the address of the input": lambda t: t["x"].numpy(),
    "writes the input": lambda t: budget(None)(t["x"].zero_)(),
    "trains under a budget": lambda _: train_a_little(),
}


@pytest.mark.parametrize("plain_input", [True, False])
@pytest.mark.parametrize("errand", ERRANDS)
def test_a_replayed_kernel_waits_for_a_worker_that(errand, plain_input):
    dtr.allow_replay(with_worker)
    source, weight = batch(), batch()
    want = source + 1
    with budget(None) as run:
        x = source if plain_input else source.clone()
        noise = torch.native_dropout(weight, 0.5, True)[0]
        tensors = {"x": x, "y": with_worker(x), "weight": weight, "reader": x * weight}
        tensors |= {"other": x.cos(), "noise": noise}
        assert all(dtr.evict(tensors[name]) for name in ("y", "reader", "noise"))
        errands.append(lambda: ERRANDS[errand](tensors))
        assert_same_bits(tensors["y"] * 1, want)
    assert not errands
    assert run.stats.recomputed_ops > 0


def test_threads_allocate_with_the_gil_and_the_generator_held():
    run_script(
        """
        import copy, faulthandler, threading, warnings
        faulthandler.dump_traceback_later(60, exit=True)
        warnings.simplefilter("ignore")
        scope = budget(dtr.memory_allocated("cpu") + 600_000, strict=False, max_slowdown=1e9)

        @scope
        def work():
            x = torch.randn(1024)
            for _ in range(80):
                hs = [x.sin() for _ in range(120)]
                for h in hs[:25]:
                    hs += [torch.get_rng_state(), torch.native_dropout(h, 0.5, True)[0]]
                # History holds a storage with a Python object, when a draw needs its room.
                hs += [copy.deepcopy(x).expand(2, -1) + 1, torch.bernoulli(x.sigmoid())]

        threads = [threading.Thread(target=work) for _ in range(3)]
        with scope as run:
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert run.stats.recomputed_ops > 0
        """
    )


@pytest.mark.parametrize("writers_have_budgets", [True, False])
def test_threads_update_shared_weights_without_a_lock(writers_have_budgets):
    if not writers_have_budgets and torch.__version__ < "2.13":
        pytest.skip("storages report pointers from torch 2.13")
    model, x, stop = network(24), batch(), threading.Event()
    scope = budget(room_for(24), max_slowdown=1e9)

    def train():
        for _ in range(25):
            with scope:
                grads = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
                for parameter, grad in zip(model.parameters(), grads, strict=True):
                    parameter.data.sub_(grad, alpha=0.1)

    # A result stays if its weight was written meanwhile. So the writer goes at the trainers' pace:
    # by a clock, it would spoil more results on a slow machine than the limit has room for.
    is_due = threading.Event()
    for layer in model[::8]:
        layer.register_forward_hook(lambda *_: is_due.set())
        layer[0].weight.register_hook(lambda _: is_due.set())

    def decay():
        with scope if writers_have_budgets else contextlib.nullcontext():
            while not stop.is_set():
                if is_due.wait(0.1):
                    is_due.clear()
                    for parameter in model.parameters():
                        parameter.data.mul_(0.9999)

    first_loss = loss_of(model(x)).item()
    with scope as run, ThreadPoolExecutor(3) as pool:
        writer, trainers = pool.submit(decay), [pool.submit(train) for _ in range(2)]
        try:
            [trainer.result() for trainer in trainers]
        finally:
            stop.set()
        writer.result()
    assert loss_of(model(x)) < first_loss / 2
    assert run.stats.recomputed_ops > 0


def test_a_result_is_what_it_first_was_though_another_thread_keeps_writing_its_input():
    weight, stop = batch(), threading.Event()

    @budget(None)
    def write():
        while not stop.wait(0.0001):
            weight.add_(1)

    with budget(None) as run, ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for _ in range(300):
                y = weight.repeat(4, 1)
                with dtr.paused():
                    first = y.clone()
                dtr.evict(y)
                assert torch.equal(y, first)
        finally:
            stop.set()
        writer.result()
    assert run.stats.recomputed_ops > 0


def test_a_task_does_not_lift_the_limit_of_another():
    model, x = network(), batch()

    async def task(limit, **options):
        with dtr.budget(limit, **options) as run:
            await asyncio.sleep(0)
            loss_of(model(x)).backward()
            await asyncio.sleep(0)
        return run.stats

    async def main():
        return await asyncio.gather(task(room_for(9)), task("1GiB", strict=False))

    with budget(None, policy="lru"):  # Both take its device.
        tight, _ = asyncio.run(main())
    assert tight.peak_bytes <= tight.limit_bytes
    assert tight.recomputed_ops > 0


def test_tasks_that_share_a_budget_object_each_end_their_own_use():
    scope, x = budget(None), batch()

    async def task(pauses):
        with scope as run:
            for _ in range(pauses):
                await asyncio.sleep(0)
            assert dtr.evict(x.sin())
        return run

    async def main():
        return await asyncio.gather(task(1), task(3))

    assert [run.stats.evictions for run in asyncio.run(main())] == [1, 2]
