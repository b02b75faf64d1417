"""The limit on PyTorch's real allocators: exact from the first call, and never ignored."""

import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cuda_stand_in import count, set_card
from new_process import run_with
from torch import nn

import torch_dtr as dtr

MIB, GIB = 1 << 20, 1 << 30

TRAIN_AT_HALF = """
import torch, torch_dtr as dtr
layers = (m for _ in range(12) for m in (torch.nn.Linear(1500, 1500), torch.nn.GELU()))
model, x = torch.nn.Sequential(*layers).cuda(), torch.empty(20000, 1500, device="cuda")
for _ in range(3):
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget("1.4GiB") as run:
        model(x).sum().backward()
    assert run.stats.recomputed_ops > 0
    assert torch.cuda.max_memory_allocated() <= run.stats.limit_bytes
"""


@pytest.mark.parametrize(
    "settings",
    [
        "backend:cudaMallocAsync",
        "roundup_power2_divisions:2",
        "max_split_size_mb:64,garbage_collection_threshold:0.6",
    ],
)
def test_other_allocator_settings_keep_the_limit(settings):
    done = run_with(TRAIN_AT_HALF, PYTORCH_ALLOC_CONF=settings, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert done.returncode == 0, done.stderr


def test_an_allocator_that_does_not_cache_is_refused():
    done = run_with(TRAIN_AT_HALF, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ValueError" in done.stderr
    assert "unset PYTORCH_NO_CUDA_MEMORY_CACHING" in done.stderr


def test_an_allocator_that_was_switched_off_is_refused():
    dtr.memory_allocated()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        with pytest.raises(ValueError, match="caching_allocator_enable"), dtr.budget("1GiB"):
            pass
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


def test_a_kernel_that_allocates_in_a_loop_needs_only_its_peak():
    model, x = nn.Bilinear(96, 96, 512).cuda(), torch.empty(2048, 96, device="cuda")
    torch.empty(8 * GIB, dtype=torch.uint8, device="cuda")  # An old, higher peak.
    for _ in range(3):
        with dtr.budget(torch.cuda.memory_allocated() + 256 * MIB) as run:
            model(x, x).sum().backward()
        assert 0 < run.stats.peak_bytes <= run.stats.limit_bytes


@pytest.mark.parametrize(
    "operation",
    [
        lambda large, weight: large[:1].expand(8192, 1024) @ weight,  # Copies its operand.
        lambda large, _: large.flatten().sort(),
        lambda large, _: large.flatten().unique(),  # Takes raw memory for Thrust.
        lambda large, _: large.new_empty(0).resize_(16 * MIB),
    ],
)
def test_a_first_call_keeps_the_limit_whatever_it_allocates(operation):
    large, weight = torch.empty(2048, 1024, device="cuda"), torch.empty(1024, 1024, device="cuda")
    weight @ weight
    limit = torch.cuda.memory_allocated() + 200 * MIB
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget(limit) as run:
        kept = [weight + i for i in range(60)]
        operation(large, weight)
        del kept
    assert limit - 8 * MIB < torch.cuda.max_memory_allocated() <= limit
    assert run.stats.overshoots == 0


def test_values_that_move_to_larger_blocks_keep_the_limit():
    def empty(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    x = torch.empty(11 * MIB // 4 + 128, device="cuda", requires_grad=True)
    empty(96 * MIB)  # The one segment that could serve the request below.
    with dtr.budget(None):
        values = [x.sin() for _ in range(4)]
        blocks = [empty(12 * MIB) for _ in range(40)]  # Too small to be split for a value.
        blocks.clear()
        limit = torch.cuda.memory_allocated() + 95 * MIB
        with dtr.budget(limit) as run:
            empty(94 * MIB)
    assert all(dtr.is_checkpoint(value) for value in values)
    assert run.stats.peak_bytes <= limit


def climb(x, results):
    """Holds so many results at once, each after a temporary that is freed unseen."""
    return len([(torch.empty_like(x).numel(), x.sin()) for _ in range(results)])


@pytest.mark.parametrize("results", [5, 20, 21, 40])
def test_peaks_are_exact_after_calm_steps(results):
    x = torch.empty(MIB, device="cuda")
    climb(x, 50)  # From now on the cache has every block.
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget("1TiB", policy="online") as outer:
        for _ in range(3):
            climb(x, 20)
        first_peak = torch.cuda.max_memory_allocated()
        climb(x, results)
        assert outer.stats.peak_bytes == torch.cuda.max_memory_allocated() >= first_peak
        torch.cuda.reset_peak_memory_stats()
        with dtr.budget("1TiB") as inner:
            torch.empty(3 * MIB, device="cuda")
        assert inner.stats.peak_bytes == torch.cuda.max_memory_allocated() < first_peak


def test_the_limit_holds_and_evicts_nothing_early_after_calm_steps():
    x = torch.empty(MIB, device="cuda")
    climb(x, 50)
    limit = torch.cuda.memory_allocated() + 24 * x.nbytes
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget(limit, policy="online") as run:
        for results in (20, 3, 3, 3, 3, 3, 20):
            climb(x, results)
        assert run.stats.evictions == 0
        climb(x, 40)
    assert run.stats.evictions > 0
    assert run.stats.peak_bytes == torch.cuda.max_memory_allocated() <= limit


def take_blocks_as_another_library(x, limit):
    climb(x, 50)
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget(limit, policy="online") as run:
        for results in (21, 21, 1):
            climb(x, results)
        assert run.stats.evictions == 0
        blocks = [torch.cuda.caching_allocator_alloc(x.nbytes) for _ in range(12)]
        held = [x.sin() for _ in range(16)]
        blocks.append(torch.cuda.caching_allocator_alloc(4 * x.nbytes))
        for block in blocks:
            torch.cuda.caching_allocator_delete(block)
    assert sum(map(dtr.is_evicted, held)) >= 8
    assert run.stats.peak_bytes == torch.cuda.max_memory_allocated() <= limit


def take_blocks_before_and_after_the_cache_is_crowded():
    """The first snapshot shows that we have begun to follow the allocator's reports."""

    def is_followed():
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)
        return "snapshot" in [event["action"] for event in history[:-1]]

    x = torch.empty(16 * MIB, device="cuda")
    limit = torch.cuda.memory_allocated() + 24 * x.nbytes
    torch.cuda.memory._record_memory_history(context=None)
    take_blocks_as_another_library(x, limit)
    assert not is_followed()

    torch.cuda.empty_cache()
    set_card(limit + 4 * x.nbytes)
    with dtr.budget("auto"):
        held = [x[: 16 * MIB - 400_000 * i].sin() for i in range(30)]
        torch.empty(16 * x.numel(), device="cuda")
    del held
    assert is_followed()
    set_card(40 * GIB)
    take_blocks_as_another_library(x, limit)


def test_blocks_that_other_libraries_take_from_the_cache_count():
    folder = str(Path(__file__).parent)
    done = run_with(
        f"import sys; sys.path.insert(0, {folder!r}); import test_limit\n"
        "test_limit.take_blocks_before_and_after_the_cache_is_crowded()"
    )
    assert done.returncode == 0, done.stderr


def test_blocks_that_a_graphs_pool_restores_count():
    x, graph = torch.empty(16 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [x.cos() for _ in range(12)]
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    addresses = [result.data_ptr() for result in results]
    del results
    limit = torch.cuda.memory_allocated() + 24 * x.nbytes
    climb(x, 50)
    torch.cuda.reset_peak_memory_stats()
    with dtr.budget(limit, policy="online") as run:
        for count_of_results in (21, 21, 1):
            climb(x, count_of_results)
        torch._C._cuda_setCheckpointPoolState(0, state, [], [])
        held = [x.sin() for _ in range(16)]
        for address in addresses:
            torch._C._cuda_cudaCachingAllocator_raw_delete(address)
    assert sum(map(dtr.is_evicted, held)) >= 4
    assert run.stats.peak_bytes == torch.cuda.max_memory_allocated() <= limit


def test_no_interrupt_is_lost_among_new_shapes():
    fired = []

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    def run_until_fired(rows):
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        while not fired:
            F.layer_norm(x[: next(rows)], (64,))

    x, rows = torch.empty(1 << 20, 64, device="cuda"), iter(range(8, 1 << 20))
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with dtr.budget("1TiB"):
            for _ in range(10):
                fired.clear()
                with pytest.raises(KeyboardInterrupt):
                    run_until_fired(rows)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_shapes_that_never_repeat_are_not_timed():
    x, events = torch.empty(1 << 16, device="cuda"), count("event_records")
    with dtr.budget("1TiB"):
        results = [x[:size].atan() for size in range(3000, 3100)]
        assert all(map(dtr.is_checkpoint, results))
    assert count("event_records") == events


def test_threads_that_need_the_gil_to_allocate_do_not_deadlock():
    """With memory history on, the allocator takes the GIL, which other threads hold."""
    source = """
import threading, torch, torch_dtr as dtr, cuda_stand_in
cuda_stand_in.set_card(3 << 30)
torch.cuda.memory._record_memory_history(max_entries=100)
layers = (m for _ in range(24) for m in (torch.nn.Linear(1024, 1024), torch.nn.GELU()))
model, x = torch.nn.Sequential(*layers).cuda(), torch.empty(20000, 1024, device="cuda")
done = threading.Event()

def allocate(make):
    while not done.is_set():
        make()

makers = [
    lambda: torch.UntypedStorage(90 << 20, device="cuda"),
    lambda: torch.empty(130 << 20, dtype=torch.uint8, device="cuda"),
]
for make in makers:
    threading.Thread(target=allocate, args=[make], daemon=True).start()
sys.setswitchinterval(1e-5)
for _ in range(5):
    with dtr.budget("auto") as run:
        model(x).sum().backward()
    assert run.stats.recomputed_ops > 0
done.set()
os._exit(0)
"""
    done = run_with("import os, sys" + source)
    assert done.returncode == 0, done.stderr


def test_transformers_default_experts_reach_the_peak_of_checkpointing():
    import transformers

    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=12,
        hidden_size=1024,
        moe_intermediate_size=512,
        num_experts=8,
        num_experts_per_tok=4,
        num_attention_heads=16,
        vocab_size=512,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.zeros(8, 2048, dtype=torch.long, device="cuda")

    model.gradient_checkpointing_enable()
    torch.cuda.reset_peak_memory_stats()
    model(tokens, labels=tokens).loss.backward()
    peak = torch.cuda.max_memory_allocated()
    model.gradient_checkpointing_disable()
    model.zero_grad()
    with dtr.budget(peak, max_slowdown=1e6) as run:
        model(tokens, labels=tokens).loss.backward()
    assert run.stats.recomputed_ops > 0
    assert run.stats.peak_bytes <= peak
