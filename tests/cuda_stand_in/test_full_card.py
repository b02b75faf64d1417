"""Training on a card that plain PyTorch does not fit. Times are the stand-in's modelled ones."""

import contextlib
import gc
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from cuda_stand_in import count, set_card, set_other_processes
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dtr as dtr

MIB, GIB = 1 << 20, 1 << 30
SETTLING_STEPS = 5


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, 11 * width // 4), nn.Linear(width, 11 * width // 4)
        self.down, self.mix = nn.Linear(11 * width // 4, width), nn.Linear(width, width)

    def forward(self, x):
        x = x + self.mix(self.norm(x)).tanh()
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    """Has a language model's mix of sizes: many activations of 64 to 176 MiB, then 2 GiB logits."""

    def __init__(self, width=2048, words=32000):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width) for _ in range(20))

    def forward(self, tokens, checkpointed):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens)


@dataclass
class Step:
    flushes: int
    waits: int
    busy_nanos: int
    allocated_peak: int
    reserved_peak: int
    stats: dtr.Stats | None


def flushes():
    return torch.cuda.memory_stats()["num_alloc_retries"]


def train(limit, steps=9, lengths=(16384,), accumulate=1, after_step=lambda: None):
    """A limit of "checkpoint" or "plain" means no budget."""
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model = Model().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.cuda.empty_cache()
    scope = (
        contextlib.nullcontext if limit in ("checkpoint", "plain") else partial(dtr.budget, limit)
    )
    history = []
    for index in range(steps):
        tokens = torch.zeros(lengths[index % len(lengths)], dtype=torch.long, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = flushes(), count("synchronizations"), count("busy_nanos")
        with scope() as run:
            for _ in range(accumulate):
                model(tokens, limit == "checkpoint").backward()
            optimizer.step()
            optimizer.zero_grad()
        after = flushes(), count("synchronizations"), count("busy_nanos")
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        history.append(
            Step(*(b - a for a, b in zip(before, after, strict=True)), *peaks, run and run.stats)
        )
        after_step()
    return history


def assert_settles(history):
    for step in history:
        assert step.allocated_peak <= step.stats.limit_bytes
        assert step.stats.cache_flushes == step.flushes
    settled = history[SETTLING_STEPS:]
    assert [(step.flushes, step.waits) for step in settled] == [(0, 0)] * len(settled)
    assert any(step.stats.recomputed_ops > 0 for step in settled)


def train_and_keep(rows, combine=lambda x: x, steps=4):
    """Returns the model, which still has its gradients, and the last step's statistics."""
    with torch.device("cuda"):
        model, tokens = Model().bfloat16(), torch.zeros(rows, dtype=torch.long)
    for block in model.blocks:
        block.register_forward_hook(lambda _block, _inputs, result: combine(result))
    for _ in range(steps):
        model.zero_grad()
        with dtr.budget("auto") as run:
            model(tokens, checkpointed=False).backward()
    return model, run.stats


def test_resident_results_do_not_cut_up_the_cache():
    def add_at_random_places(x):
        return x.index_add(0, torch.zeros(len(x), dtype=torch.long, device="cuda"), x)

    def take_the_address(x):
        x.data_ptr()
        return x

    set_card(15 * GIB)
    for combine in (add_at_random_places, take_the_address):
        stats = train_and_keep(16384, combine, steps=6)[1]
        assert stats.recomputed_ops > 0
        assert stats.cache_flushes == 0
        gc.collect()
        torch.cuda.empty_cache()


@pytest.mark.parametrize(("rows", "evicts"), [(9000, False), (16384, True)])
def test_other_streams_get_memory_after_the_training(rows, evicts):
    set_card(22 * GIB)
    model, stats = train_and_keep(rows)
    assert (stats.evictions > 0) == evicts
    assert torch.cuda.memory_reserved() > 15 * GIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < (12 if evicts else 7) * GIB
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(8 * GIB, dtype=torch.uint8, device="cuda")
    del model


def test_a_side_stream_keeps_its_share_of_the_card():
    side = torch.cuda.Stream()

    def prefetch(x):
        with torch.cuda.stream(side):
            torch.empty(700 * MIB, dtype=torch.uint8, device="cuda")
        return x

    set_card(17 * GIB)
    stats = train_and_keep(16384, prefetch, steps=6)[1]
    assert stats.recomputed_ops > 0
    assert stats.cache_flushes == 0


def test_plain_pytorch_does_not_fit():
    set_card(24 * GIB)
    with pytest.raises(torch.OutOfMemoryError):
        train("plain", steps=2)


@pytest.mark.usefixtures("allocator")
@pytest.mark.parametrize("card", [17, 24])
def test_auto_settles_and_beats_checkpoint(card):
    set_card(card * GIB)
    ours, theirs = train("auto"), train("checkpoint", steps=2)
    assert_settles(ours)
    assert max(step.busy_nanos for step in ours[SETTLING_STEPS:]) < theirs[-1].busy_nanos
    assert ours[-1].stats.limit_bytes == ours[1].stats.limit_bytes


@pytest.mark.usefixtures("allocator")
def test_a_card_with_little_more_than_the_loss_needs():
    set_card(14 * GIB)
    assert_settles(train("auto"))


@pytest.mark.usefixtures("allocator")
def test_a_longer_sequence_than_any_before_needs_no_flush():
    set_card(16 * GIB)
    assert_settles(train("auto", 10, [12000, 9000, 13000, 8000, 11000, 14000, 9500, 15000, 16384]))


def test_accumulating_gradients_do_not_cut_up_the_cache():
    set_card(18 * GIB)
    assert_settles(train("auto", steps=7, accumulate=2))


def test_a_program_that_empties_the_cache_after_each_step():
    set_card(20 * GIB)
    assert_settles(train("auto", steps=7, after_step=torch.cuda.empty_cache))


@pytest.mark.parametrize("card", [24, 79])
def test_a_limit_is_on_allocated_bytes_and_the_cache_stays_near_it(card):
    set_card(card * GIB)
    history = train(f"{18 if card == 79 else 20}GiB")
    assert_settles(history)
    last = history[-1]
    assert last.stats.peak_bytes == last.allocated_peak > 0.9 * last.stats.limit_bytes
    assert last.stats.reserved_peak_bytes == last.reserved_peak < 1.1 * last.stats.limit_bytes


def test_a_limit_above_the_card_works_as_auto_does():
    set_card(19 * GIB)
    assert_settles(train("1TiB"))


def test_auto_keeps_to_the_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.27)
    history = train("auto")
    assert_settles(history)
    assert max(step.reserved_peak for step in history) <= 0.27 * count("card_bytes")


def test_auto_leaves_other_processes_their_memory():
    set_card(40 * GIB)
    set_other_processes(18 * GIB)
    history = train("auto")
    assert_settles(history)
    assert history[-1].stats.limit_bytes < 22 * GIB
    assert torch.cuda.mem_get_info()[0] > 100 * MIB


def test_a_failed_allocation_evicts_only_what_is_in_its_way():
    source = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    torch.empty(4 * GIB, dtype=torch.uint8, device="cuda")  # Leaves one large segment.
    torch.empty(1, device="cuda")  # And a small one, for the inputs' fingerprints.
    set_card(count("used_bytes"))
    with dtr.budget(None, policy="lru") as run:  # The default's victims depend on measured times.
        results = [source + 1 for _ in range(64)]
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
        assert sum(map(dtr.is_evicted, results)) == run.stats.evictions == 8
    assert run.stats.retries == 1


def test_a_request_that_can_never_fit_evicts_nothing():
    source = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    with dtr.budget(None):
        result = source + 1
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            torch.empty(100 * GIB, dtype=torch.uint8, device="cuda")
        assert not dtr.is_evicted(result)
