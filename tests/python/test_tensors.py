"""Manual control of tensors, and what is and is not kept for their sake."""

import ctypes
import weakref

import numpy as np
import pytest
import torch
from support import (
    ACTIVATION,
    ROWS,
    WIDTH,
    assert_exact,
    assert_same_bits,
    batch,
    budget,
    gradients,
    loss_of,
    network,
    room_for,
)

import torch_dtr as dtr
from torch_dtr import testing


def test_an_evicted_tensor_frees_its_memory_and_comes_back():
    x = batch()
    with budget(None) as run:
        y = x.sin()
        before = dtr.memory_allocated()
        assert dtr.evict(y)
        assert dtr.memory_allocated() == before - ACTIVATION
        assert_same_bits(y + 0, x.sin())
    assert (run.stats.evictions, run.stats.recomputed_ops) == (1, 1)


def test_views_and_layouts_of_an_evicted_tensor_need_no_recomputation():
    x = batch()
    with budget(None):
        y = x.sin()
        dtr.evict(y)
        view = y.t()[3:].unsqueeze(0).detach()
        like = torch.zeros_like(y)
        assert (view.shape, view.stride()[1:]) == ((1, WIDTH - 3, ROWS), (1, WIDTH))
        assert dtr.is_evicted(y)
        assert dtr.evict(like)
        assert like.sum() == 0
        assert dtr.is_evicted(y)
    assert_same_bits(view, x.sin().t()[3:].unsqueeze(0))


def test_inputs_small_results_and_gradients_stay_plain():
    x = batch().requires_grad_()
    with budget(None):
        y = x * 2
        loss = y.sum()
        loss.backward()
        assert [dtr.is_checkpoint(t) for t in (y, x, loss, x.grad)] == [True, False, False, False]
        assert not dtr.evict(x)


def test_a_pinned_tensor_is_resident_for_good():
    x = batch()
    with budget(None):
        y = x.sin()
        dtr.evict(y)
        dtr.pin(y)
        assert not dtr.is_evicted(y)
        assert not dtr.evict(y)
        assert dtr.is_checkpoint(y)
    assert_same_bits(y, x.sin())


def test_checkpoint_and_decheckpoint_work_without_a_budget_and_pass_gradients():
    x = batch().requires_grad_()
    wrapped = dtr.checkpoint(x)
    result = wrapped * 3
    assert dtr.checkpoint(wrapped) is wrapped
    assert dtr.evict(wrapped)
    assert dtr.evict(result)
    plain = dtr.decheckpoint(result)
    assert not dtr.is_checkpoint(plain)
    assert_same_bits(plain, x * 3)
    plain.sum().backward()
    assert_same_bits(x.grad, torch.full_like(x, 3))


def test_checkpoint_takes_small_tensors_too():
    small = torch.arange(3.0)
    with budget(None):
        wrapped = dtr.checkpoint(small)
        assert dtr.evict(wrapped)
        assert wrapped.tolist() == [0, 1, 2]
        assert not dtr.is_checkpoint(small + 1)


def test_short_lived_inputs_outlive_the_replays_that_need_them():
    x = batch()
    with budget(None):
        y = (x * torch.tensor(2.0) + 0.25) * torch.full((WIDTH,), 3.0)
        torch.full((WIDTH,), 7.0)  # Would reuse the memory of the last one.
        assert dtr.evict(y)
    assert_same_bits(y, (x * 2 + 0.25) * 3)


def test_a_write_to_a_small_input_copies_it_and_one_to_a_large_input_keeps_the_result():
    small, large = torch.ones(WIDTH), torch.ones(4, ROWS, WIDTH)
    x = batch()
    with budget(None):
        scaled, summed = x * small, large.sum(0)
        small.zero_()
        assert dtr.evict(scaled)
        assert dtr.evict(summed)
        large.zero_()
        assert not dtr.evict(summed)
    assert_same_bits([scaled, summed], [x, torch.full_like(x, 4)])


def test_a_refilled_numpy_buffer_does_not_change_results():
    buffer = np.ones((ROWS + 1, 1), np.float32)
    x = batch()
    with budget(None):
        y = x * torch.from_numpy(buffer)[1:]
        assert dtr.evict(y)
        buffer[:] = 5
    assert_same_bits(y, x)


def test_a_weight_that_numpy_still_shares_is_copied_and_only_then():
    weight, x = torch.nn.Parameter(torch.ones(WIDTH)), batch()
    array = weight.detach().numpy()
    with budget(None):
        before = dtr.memory_allocated()
        y = x * weight
        assert dtr.evict(y)
        array[3] = 2
        assert_same_bits(y.detach(), x)
        del array, y
        y = x * weight
        assert dtr.memory_allocated() == before + y.nbytes


@pytest.mark.parametrize("way", ["dlpack", "shared memory"])
def test_memory_that_was_shared_beforehand_may_be_written(way):
    x = torch.zeros(ROWS, 1)
    alias = np.from_dlpack(x) if way == "dlpack" else x.share_memory_().numpy()
    with budget(None):
        y = x.repeat(1, WIDTH)
        assert dtr.evict(y)
        ctypes.memset(alias.ctypes.data + 12, 1, 8)
        assert y.count_nonzero() == 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="storages report pointers from torch 2.13")
def test_a_custom_operator_may_write_state_that_is_no_argument():
    state = torch.zeros(ROWS)

    @torch.library.custom_op("dtr_tensors::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        state[3] += 1
        return x.clone()

    with budget(None):
        y = state.repeat(WIDTH)
        assert dtr.evict(y)
        count(torch.ones(1))
        assert y.sum() == 0


def test_a_custom_operator_may_draw_from_the_default_generator_besides_its_own():
    with torch.library._scoped_library("dtr_tensors", "FRAGMENT") as library:
        library.define("noisy(Tensor x, Generator? generator=None) -> Tensor")
        library.impl(
            "noisy",
            lambda x, generator=None: x + torch.rand(x.shape, generator=generator) + torch.rand(1),
            "CPU",
        )
        dtr.allow_replay("dtr_tensors::noisy")
        x = batch()
        with budget(None):
            y = torch.ops.dtr_tensors.noisy(x)
            first = y.sum()
            assert dtr.evict(y)
            assert y.sum() == first
            del y


BUFFERS = {
    "zeros": lambda x: torch.zeros(x.shape),
    "empty_like": torch.empty_like,
    "a result": torch.cos,
}


@pytest.mark.parametrize("name", BUFFERS)
def test_a_custom_operator_may_fill_an_argument_without_saying_so(name):
    if name == "a result" and torch.__version__ < "2.13":
        pytest.skip("storages report pointers from torch 2.13")

    def fill(x, out):
        out.copy_(x.tanh())

    with torch.library._scoped_library("dtr_buffers", "DEF") as library, budget(None) as run:
        library.define("fill(Tensor x, Tensor out) -> ()")
        library.impl("fill", fill, "CPU")
        source = batch().requires_grad_()
        x = source.sin().detach()
        out = BUFFERS[name](x)
        assert dtr.is_checkpoint(out)
        torch.ops.dtr_buffers.fill(x, out)
        assert not dtr.evict(out)
        assert dtr.evict(x)
        assert_same_bits(out, x.tanh())
    assert run.stats.recomputed_ops > 0


CONSTANTS = {
    "zeros": torch.zeros,
    "ones": torch.ones,
    "full": lambda shape, **options: torch.full(shape, 0.5, **options),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_that_a_forward_pass_scatters_into_is_recomputed(name):
    def program(scope):
        model, h, index = network(24), batch(), torch.randperm(ROWS)
        with scope():
            for layer in model:
                h = CONSTANTS[name](h.shape).index_add_(0, index, layer(h))
            loss_of(h).backward()
        return gradients(model)

    assert_exact(program, activations=14)


@pytest.mark.parametrize("name", CONSTANTS)
def test_constants_are_plain_outside_a_forward_pass(name):
    make, x = CONSTANTS[name], batch().requires_grad_()
    with budget(None):
        assert not dtr.is_checkpoint(make(x.shape))
        loss = x.sin().sum()
        inside = make(x.shape, dtype=torch.float64)
        assert dtr.evict(inside)
        assert make(x.shape, device="meta").is_meta
        assert torch.zeros(x.shape, layout=torch.sparse_coo).is_sparse
        loss.backward()
        assert not dtr.is_checkpoint(make(x.shape))
    assert_same_bits(inside, make(x.shape, dtype=torch.float64))


@pytest.mark.parametrize("noise", [1, 4])
def test_inputs_that_cannot_be_recomputed_do_not_pile_up(noise):
    def peak(**options):
        h = batch().requires_grad_()
        with budget(None, **options) as run:
            for _ in range(40):
                h = (h + torch.randn(noise, ROWS, WIDTH)[0]).tanh()
        return run.stats.peak_bytes

    assert peak() < 1.3 * peak(min_bytes=1 << 40)


@pytest.mark.parametrize("policy", ["dtr-eq", "online"])
def test_a_tensor_evicted_in_one_step_can_be_pinned_in_the_next(policy):
    x = batch()
    with budget(room_for(2.5), policy=policy):
        first, second, third = x.sin(), x.cos(), x.tan()
        assert any(map(dtr.is_evicted, (first, second)))
    with budget(None, policy=policy):
        dtr.pin(first)
        dtr.pin(second)
        assert_same_bits([first, second, third], [x.sin(), x.cos(), x.tan()])


def test_a_write_that_nobody_announces_is_an_error_and_not_a_wrong_value():
    x = batch()
    address = x.data_ptr()
    with budget(None):
        y = x.sin()
        dtr.evict(y)
        ctypes.memset(address, 0, ACTIVATION)
        with pytest.raises(RuntimeError, match=r"aten::sin.*changed"):
            y.sum()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="storages report pointers from torch 2.13")
def test_a_write_through_a_pointer_taken_later_is_seen():
    x = batch()
    want = x.sin()
    with budget(None):
        y = x.sin()
        dtr.evict(y)
        x.numpy()[5, 5] = 9
    assert_same_bits(y, want)


def test_kept_predictions_do_not_keep_their_batches():
    weight, predictions = torch.randn(WIDTH, 2), []
    before = dtr.memory_allocated("cpu")
    with budget(None) as run, torch.no_grad():
        for _ in range(50):
            predictions.append(batch() @ weight)
    assert run.stats.peak_bytes - before < 50 * predictions[0].nbytes + 8 * ACTIVATION


def test_a_batch_from_numpy_is_freed_with_its_last_use():
    array = np.ones((ROWS, WIDTH), np.float32)
    alive = weakref.ref(array)
    with budget(None):
        result = torch.from_numpy(array).repeat(2, 1)
        del array
        assert alive() is None
        assert dtr.evict(result)
        assert result.sum() == 2 * ROWS * WIDTH


def test_a_state_carried_for_ever_has_a_bounded_history():
    state = torch.ones(2048)
    with budget(None):
        for _ in range(20000):
            state = state + 1
        assert testing.history_size() < 10000
    assert state[0] == 20001


def test_a_long_history_is_replayed_and_freed_without_recursion():
    x, length = torch.zeros(1), 100_000
    with budget(None, min_bytes=0) as run:
        # Something large and live makes the history worth keeping.
        anchor = (x + 1).expand(1 << 26).clone()
        value = anchor[:1] + 0
        for _ in range(length):
            value = value + 1
        assert dtr.evict(value)
        assert value.item() == length + 1
        del value, anchor
    assert run.stats.recomputed_ops > length
    assert testing.history_size() == 0


def test_recomputation_shows_in_the_profiler():
    x = batch()
    with (
        budget(None),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        y = x.sin()
        dtr.evict(y)
        y.sum()
    assert "dtr::recompute aten::sin" in {event.name for event in profile.events()}
