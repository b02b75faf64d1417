"""What keeps the host ahead of the card: few questions to the allocator, true costs, and plans."""

import pytest
import torch
from cuda_stand_in import count, set_card
from torch import nn

import torch_dtr as dtr

MIB, GIB = 1 << 20, 1 << 30


def tower(depth=24, width=2048):
    layers = (m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU()))
    with torch.device("cuda"):
        return nn.Sequential(nn.Embedding(1000, width).requires_grad_(False), *layers)


def step(model, rows):
    model(torch.zeros(rows, dtype=torch.long, device="cuda")).sum().backward()
    model.zero_grad()


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("limit", ["auto", "2GiB"])
def test_a_steady_step_takes_no_snapshot_of_the_allocator(limit, flushes, allocator):
    model = tower()
    set_card(4 * GIB if limit == "auto" else 40 * GIB)
    with dtr.budget(limit) as run:
        for rows in (16000, 15000, 16384, 14000, 15500):
            step(model, rows)
        torch.cuda.memory._record_memory_history(context=None)
        try:
            before = run.stats
            torch.cuda.memory._snapshot()  # Shows that the history lists snapshots.
            for rows in (14500, 16100):
                if flushes:
                    torch.cuda.empty_cache()
                step(model, rows)
            history = torch.cuda.memory._snapshot()["device_traces"][0]
        finally:
            torch.cuda.memory._record_memory_history(None)
        assert run.stats.recomputed_ops > before.recomputed_ops
    actions = [event["action"] for event in history]
    assert actions[0] == "snapshot"
    assert "snapshot" not in actions[1:-1]


@pytest.mark.parametrize("offload", [None, "host"])
def test_lengths_that_never_repeat_follow_a_plan(offload):
    model = dtr.offload(tower()) if offload else tower()
    limit = torch.cuda.memory_allocated() + (400 if offload else 1500) * MIB
    with dtr.budget(limit, offload=offload) as run:
        for number in range(10):
            before = run.stats
            step(model, 8192 - number * 211 % 1000)
            assert number < 4 or run.stats.planned_steps == before.planned_steps + 1
    assert run.stats.recomputed_ops > 0
    assert (run.stats.offloaded_bytes > 0) == bool(offload)


def test_lengths_that_never_repeat_follow_a_plan_with_tiles():
    model = tower(depth=8).append(nn.Linear(2048, 32768, device="cuda"))
    with dtr.budget(torch.cuda.memory_allocated() + 2000 * MIB) as run:
        for number in range(10):
            before = run.stats
            tokens = torch.zeros(8192 - number * 211 % 1000, dtype=torch.long, device="cuda")
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            model.zero_grad()
            assert run.stats.tiled_ops > before.tiled_ops
            assert number < 4 or run.stats.planned_steps == before.planned_steps + 1


@pytest.mark.parametrize("policy", ["online", "plan", "dtr"])
def test_dear_results_are_offloaded_rather_than_recomputed(policy):
    # A product this wide takes several times as long as its result's way to the host and back.
    width = 1 << 15
    weight = torch.empty(width, width, device="cuda")
    inputs = torch.empty(4096, width, device="cuda", requires_grad=True)

    def train(**options):
        limit = torch.cuda.memory_allocated() + 9 * inputs.nbytes
        with dtr.budget(limit, policy=policy, **options) as run:
            for _ in range(4):
                h = inputs
                for _ in range(24):
                    h = (h @ weight).tanh()
                h.sum().backward()
                inputs.grad = None
        return run.stats

    dropping, offloading = train(), train(offload="host")
    assert offloading.offloaded_bytes > 0
    assert offloading.recomputed_ops < dropping.recomputed_ops / 2


@pytest.mark.parametrize("limit", [None, "1TiB"])
def test_fetching_ahead_does_not_overfill_a_card_that_no_limit_protects(limit):
    model = dtr.offload(tower(depth=96).requires_grad_(False))
    model[1].requires_grad_()
    with dtr.budget(512 * MIB + torch.cuda.memory_allocated() // 8, offload="host"):
        step(model, 64)
    torch.cuda.empty_cache()
    set_card(count("used_bytes") + 256 * MIB)
    with dtr.budget(limit, offload="host") as run:
        for _ in range(3):
            step(model, 64)
    assert run.stats.evictions > 0


def test_new_sizes_of_a_known_call_are_not_timed_again():
    x = torch.empty(1 << 22, device="cuda")

    def events_for(size):
        before = count("event_records")
        with dtr.budget(None):
            for _ in range(8):
                x[:size].asinh()
        return count("event_records") - before

    assert events_for(3_000_000) > 0
    assert events_for(3_100_000) == 0


def test_a_cost_leaves_out_the_stores_that_made_room():
    def cost(operator, is_pressed):
        weights = nn.ParameterList(torch.empty(GIB // 4, device="cuda") for _ in range(6))
        x = torch.empty(GIB // 4, device="cuda")
        dtr.offload(weights)
        limit = torch.cuda.memory_allocated() + 8 * MIB if is_pressed else None
        with dtr.budget(limit, offload="host", offload_limit="1TiB") as first, dtr.paused():
            held = [(operator(x), torch.cuda.synchronize()) for _ in range(5)]
        assert (first.stats.offloaded_bytes >= 4 * GIB) == is_pressed
        del held
        with dtr.budget(None) as run:
            operator(x)
        return run.stats.compute_seconds

    # A store takes 50 times as long as either kernel.
    assert cost(torch.sinh, is_pressed=True) < 8 * cost(torch.cosh, is_pressed=False)


def test_fused_adam_takes_a_gradient_that_tiles_have_made():
    logits = nn.Parameter(torch.zeros(1024, 32768, device="cuda"))
    labels = torch.zeros(1024, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW([logits], fused=True)
    with dtr.budget(torch.cuda.memory_allocated() + 572 * MIB) as run:
        for _ in range(3):
            nn.functional.cross_entropy(logits * 2, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.stats.tiled_ops > 0
