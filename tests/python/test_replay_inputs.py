"""A replay sees what the first run saw."""

import multiprocessing

import numpy as np
import pytest
import torch
from support import assert_exact, assert_same_bits, batch, budget, gradients, loss_of, network

import torch_dtr as dtr


@torch.library.custom_op("dtr_inputs::count_distinct", mutates_args=())
def count_distinct(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.full((4096,), len({tensor._cdata for tensor in tensors}))


def assert_replay_is_exact(operation):
    want = operation()
    with budget(None) as run:
        got = operation()
        assert dtr.evict(got)
        assert_same_bits(got, want)
    assert run.stats.recomputed_ops > 0


@pytest.mark.parametrize("kind", ["plain", "checkpoint", "numpy"])
@torch.inference_mode()
def test_self_attention_is_given_one_tensor_three_times(kind):
    attention = torch.nn.MultiheadAttention(256, 8, batch_first=True).double().eval()
    x = torch.randn(8, 128, 256).double()
    make = {"plain": lambda: x, "checkpoint": x.clone, "numpy": lambda: torch.from_numpy(x.numpy())}

    def attend():
        # With its weights the results outweigh a copy of NumPy's memory.
        return attention(*[make[kind]()] * 3, need_weights=True)[0]

    assert_replay_is_exact(attend)


def test_an_out_argument_that_is_also_an_input():
    torch.set_num_threads(1)  # Threads would race in plain PyTorch too.
    a, b = torch.randn(64, 64).triu().double() + 8 * torch.eye(64), torch.randn(64, 64).double()

    def solve_in_place():
        target = a * 1
        return torch.linalg.solve_triangular(target, b, upper=True, out=target)

    assert_replay_is_exact(solve_in_place)


def test_repeats_in_a_long_list():
    dtr.allow_replay(count_distinct)
    tensors = [torch.randn(4) for _ in range(20)]
    assert_replay_is_exact(lambda: count_distinct([*tensors, *tensors[::3], tensors[0].view(4)]))


@pytest.mark.parametrize(
    "operation",
    [
        lambda view: torch.slice_scatter(view, torch.zeros(1, 64), 0, 0, 1),
        lambda view: torch.select_scatter(view, torch.zeros(64), 0, 0),
        lambda view: torch.diagonal_scatter(view, torch.zeros(64)),
        lambda view: torch.as_strided_copy(view[:1], (64, 64), (64, 1)),
        lambda view: torch.ops.aten.copy(view, torch.ones(64, 64)),
    ],
)
def test_a_kernel_that_reads_beyond_its_view_of_an_array(operation):
    array = np.random.default_rng(0).random((512, 64, 64), dtype="f")
    want = operation(torch.from_numpy(array)[300]).clone()
    with budget(None) as run:
        got = operation(torch.from_numpy(array)[300]) + 0
        array[:] = 0
        assert dtr.evict(got)
        assert_same_bits(got, want)
    assert run.stats.recomputed_ops > 0


def test_only_a_slice_of_an_array_is_copied_for_a_layer():
    rows, weight = torch.from_numpy(np.ones((4096, 64), "f"))[:16], torch.ones(64, 512)
    assert_replay_is_exact(lambda: rows @ weight)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_another_process_writes_shared_memory(strategy, requires_grad):
    def program(scope):
        model, shared = network(), batch().requires_grad_(requires_grad).share_memory_()
        with scope():
            loss = loss_of(model(shared * 2))
            writer = multiprocessing.get_context("fork").Process(target=shared.data[3].zero_)
            writer.start()
            writer.join()
            loss.backward()
        assert not shared[3].any()
        return gradients(model)

    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        assert_exact(program)
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
