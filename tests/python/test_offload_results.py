"""Activations that are offloaded, also those that cannot be recomputed."""

import time

import pytest
import torch
from support import (
    ACTIVATION,
    assert_same_bits,
    batch,
    budget,
    gradients,
    loss_of,
    network,
    room_for,
)

import torch_dtr as dtr
from torch_dtr.testing import evict_everything


def define(name, pause):
    @torch.library.custom_op(f"offloading::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        time.sleep(pause)
        return x.tanh()

    operator.register_autograd(
        lambda ctx, gradient: gradient * (1 - ctx.saved_tensors[0].square()),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    return type(name, (torch.nn.Module,), {"forward": lambda _, x: operator(x)})


Unknown = define("unknown", 0)
Slow = define("slow", 0.005)
dtr.allow_replay("offloading::slow")


def train(middle, scope, steps=4):
    torch.manual_seed(0)
    model, inputs = network(24, middle), batch()
    with scope() as run:
        for _ in range(steps):
            loss_of(model(inputs)).backward()
    return gradients(model), run


@pytest.mark.parametrize("policy", ["online", "plan"])
def test_results_of_an_unknown_kernel_fit_only_by_offloading(policy, tmp_path):
    want, _ = train(Unknown, lambda: budget(None))
    with pytest.raises(dtr.BudgetExceeded):
        train(Unknown, lambda: budget(room_for(9)))
    got, run = train(Unknown, lambda: budget(room_for(9), offload=tmp_path, policy=policy))
    assert_same_bits(got, want)
    assert run.stats.offloaded_bytes >= 4 * 15 * ACTIVATION
    assert run.stats.peak_bytes <= run.stats.limit_bytes
    assert policy != "plan" or run.stats.planned_steps > 0


@pytest.mark.parametrize("policy", ["online", "plan", "dtr"])
def test_dear_results_keep_their_bits_whether_they_are_offloaded_or_recomputed(policy, tmp_path):
    # The disk's speed decides between the two. The CUDA stand-in's tests check that choice.
    want, _ = train(Slow, lambda: budget(None))
    got, run = train(Slow, lambda: budget(room_for(9), offload=tmp_path, policy=policy))
    assert_same_bits(got, want)
    assert run.stats.offloaded_bytes + run.stats.recomputed_ops > 0


def test_with_room_to_spare_nothing_is_offloaded(tmp_path):
    _, run = train(Unknown, lambda: budget(room_for(100), offload=tmp_path, policy="plan"))
    assert run.stats.offloaded_bytes == run.stats.transfer_wait_seconds == 0


def test_a_result_whose_address_is_held_stays(tmp_path):
    with evict_everything(device="cpu", offload=tmp_path):
        free, held = Unknown()(batch()), Unknown()(batch())
        array = held.numpy()
        (free + held).sum()
        assert (dtr.is_evicted(free), dtr.is_evicted(held)) == (True, False)
        array[0, 0] = 7
        assert held[0, 0] == 7


def test_writes_in_place_that_are_not_replayed(tmp_path):
    def program():
        torch.manual_seed(0)
        torch.set_num_threads(2)
        made = Unknown()(batch())
        before = made * 2
        made.mul_(3)
        racy = before.sin()
        racy.index_put_((torch.arange(8),), torch.ones(()))
        return made, before, racy.exp(), racy

    want = program()
    with evict_everything(device="cpu", offload=tmp_path):
        got = program()
        assert dtr.is_evicted(got[0])
        assert dtr.is_evicted(got[3])
        assert_same_bits(got, want)


def test_a_nested_budget_offloads_too(tmp_path):
    with budget(None, offload=tmp_path):
        _, run = train(Unknown, lambda: dtr.budget(room_for(9)), steps=1)
    assert run.stats.offloaded_bytes > 0
