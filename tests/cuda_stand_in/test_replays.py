"""A replay launches what the first run launched."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from cuda_stand_in import count, set_card, set_threads_disagree, trace
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_dtr as dtr

MIB = 1 << 20
# cuDNN's plans last for the process, so each test convolves with a batch size of its own.
batch_sizes = itertools.count(33)


def convolution():
    conv = nn.Conv2d(64, 64, 3, padding=1, bias=False).cuda()
    return conv, torch.empty(next(batch_sizes), 64, 64, 64, device="cuda")


def engines(lines):
    return [line.split()[2] for line in lines if "convolution" in line and "forward=1" in line]


def read_in_a_backward_pass(tensor):
    root = torch.ones(1, device="cuda", requires_grad=True) * 1
    root.register_hook(lambda gradient: gradient + tensor.sum())
    root.backward()


def leave_room_for(size_bytes):
    torch.cuda.empty_cache()
    set_card(count("used_bytes") + size_bytes)


@pytest.mark.parametrize("backward_after_the_block", [False, True])
def test_cudnn_benchmark_does_not_choose_again(backward_after_the_block):
    torch.backends.cudnn.benchmark = True
    set_threads_disagree(True)
    conv, x = convolution()
    with contextlib.ExitStack() as stack:
        stack.enter_context(dtr.budget("8GiB"))
        with trace() as first:
            y = conv(x)
        assert dtr.evict(y)
        if backward_after_the_block:
            stack.close()
        with trace() as again:
            read_in_a_backward_pass(y)
    assert engines(again) == engines(first)[-1:] == ["engine=0"]
    del y
    torch.cuda.synchronize()
    x.sum()
    assert torch.autograd.is_multithreading_enabled()


def test_autograd_gets_its_threads_back_from_the_operator_that_ends_the_last_check():
    conv, x = convolution()
    square = torch.empty(8192, 8192, device="cuda")
    with dtr.budget("8GiB"):
        y = conv(x)
        assert dtr.evict(y)
    assert not torch.autograd.is_multithreading_enabled()
    for _ in range(8):  # They hold up the check of the replay's inputs.
        square @ square
    read_in_a_backward_pass(y)
    del y
    torch.cuda.synchronize()
    x.sum()
    assert torch.autograd.is_multithreading_enabled()


def test_an_engine_that_was_chosen_for_lack_of_memory_is_kept():
    conv, x = convolution()
    card = count("card_bytes")
    leave_room_for(x.nbytes + 8 * MIB)
    conv(x)
    set_card(card)
    with dtr.budget(None), trace() as lines:
        y = conv(x)
        assert dtr.evict(y)
        read_in_a_backward_pass(y)
    assert engines(lines) == ["engine=1"] * 2


def test_a_workspace_evicts_rather_than_change_the_engine():
    conv, x = convolution()
    leave_room_for(5 * x.nbytes)
    with dtr.budget("auto") as run, trace() as lines:
        results = [conv(x) for _ in range(8)]
        results[0].sum()
    assert run.stats.recomputed_ops == 1
    assert engines(lines) == ["engine=0"] * 9


def test_an_engine_that_a_record_needs_is_never_dropped():
    conv, x = convolution()
    card = count("card_bytes")
    with dtr.budget(None):
        y = conv(x)
        assert dtr.evict(y)
        leave_room_for(x.nbytes + 8 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            conv(x)
        with pytest.raises(torch.OutOfMemoryError):
            y.sum()
        set_card(card)
        with trace() as lines:
            y.sum()
    assert engines(lines) == ["engine=0"]


def test_a_limit_never_changes_the_engine_but_a_full_card_may():
    conv, x = convolution()
    room = x.nbytes + 16 * MIB
    with dtr.budget(torch.cuda.memory_allocated() + room), pytest.raises(dtr.BudgetExceeded):
        conv(x)
    leave_room_for(room)
    with dtr.budget("auto"), trace() as lines:
        assert not dtr.evict(conv(x))
        y = conv(x)
        assert dtr.evict(y)
        y.sum()
    assert engines(lines) == ["engine=1"] * 3


def test_cudnn_benchmark_keeps_the_saving_and_its_search_keeps_the_limit():
    torch.backends.cudnn.benchmark = True
    _, x = convolution()
    model = nn.Sequential(*(m for _ in range(20) for m in (convolution()[0], nn.ReLU())))
    limit = torch.cuda.memory_allocated() + 11 * x.nbytes
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        with dtr.budget(limit) as run:
            model(x).sum().backward()
        assert run.stats.recomputed_ops > 0
    assert torch.cuda.max_memory_allocated() <= limit


def test_another_thread_does_not_replay_a_tuned_convolution():
    torch.backends.cudnn.benchmark = True
    conv, x = convolution()
    with dtr.budget(None), ThreadPoolExecutor() as pool:
        y = conv(x)
        assert dtr.evict(y)
        with pytest.raises(RuntimeError, match="on another thread"):
            pool.submit(dtr.pin, y).result()
        dtr.pin(y)
        assert not dtr.is_evicted(y)


def test_a_copied_input_keeps_its_alignment():
    memory, weight = torch.empty(1 << 20, device="cuda"), torch.empty(256, 2048, device="cuda")
    # DLPack lends the memory, so the record reads a copy. This view is aligned to 128 bytes only.
    x = torch.from_dlpack(memory)[32 : 32 + 256 * 256].view(256, 256)
    with dtr.budget(None):
        with trace() as first:
            y = torch.addmm(weight[0], x, weight)
        assert dtr.evict(y)
        with trace() as again:
            dtr.pin(y)
    (product,) = (line for line in again if line.startswith("cublas"))
    assert product in first


@pytest.mark.parametrize(
    ("operation", "exact"),
    [
        (lambda x, index: F.one_hot(index, 64), True),
        (lambda x, index: x.scatter(1, index, 1.0), True),
        (lambda x, index: x.index_put((index[0],), x.new_ones(())), True),
        (lambda x, index: index.cumsum(1), True),
        (lambda x, index: index.scatter_add(1, index, index), True),
        (lambda x, index: index.cumsum(1, dtype=torch.float32), False),
        (lambda x, index: x.cumsum(1), False),
        (lambda x, index: x.scatter(1, index, x), False),
        (lambda x, index: index.scatter(1, index, index), False),
    ],
)
def test_a_race_that_cannot_change_the_result_does_not_keep_it(operation, exact):
    leaf = torch.empty(128, 64, device="cuda", requires_grad=True)
    index = torch.zeros(128, 64, dtype=torch.long, device="cuda")
    with dtr.budget(None):
        assert dtr.evict(operation(leaf * 2, index)) == exact


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("without", [None, SDPBackend.CUDNN_ATTENTION])
def test_attention_leaves_its_inputs_evictable(masked, without):
    leaf = torch.empty(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with dtr.budget(None), sdpa_kernel([backend for backend in fused if backend != without]):
        inputs = [leaf * i for i in range(3)]
        mask = leaf.detach()[:, :1, :, :1].repeat(1, 1, 1, 128) if masked else None
        with trace() as first:
            result = F.scaled_dot_product_attention(*inputs, attn_mask=mask)
        assert dtr.evict(result)
        with trace() as again:
            result.sum()
        assert all(map(dtr.evict, inputs))
    assert first == again[: len(first)]


def test_a_replay_restores_the_choice_of_depthwise_kernel():
    if not hasattr(torch.backends.cudnn, "depthwise_kernel"):
        pytest.skip("this torch has no such setting")
    conv = nn.Conv2d(64, 64, 3, groups=64, bias=False).cuda().half()
    x = torch.empty(32, 64, 64, 64, device="cuda", dtype=torch.half)
    with dtr.budget(None):
        torch.backends.cudnn.depthwise_kernel = "native"
        try:
            with trace() as first:
                y = conv(x)
            torch.backends.cudnn.depthwise_kernel = "cudnn"
            assert dtr.evict(y)
            with trace() as again:
                dtr.pin(y)
            with trace() as other:
                conv(x)
        finally:
            torch.backends.cudnn.depthwise_kernel = "auto"
    assert first == again != other
