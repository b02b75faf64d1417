"""What plain PyTorch runs in P bytes runs under a limit of 1.02 P, and history does not pile up."""

import copy
import math
import os

import pytest
import torch
import transformers
from support import (
    ROWS,
    WIDTH,
    assert_same_bits,
    batch,
    budget,
    gradients,
    loss_of,
    network,
    plain_peak,
    room_for,
    run_script,
)

import torch_dtr as dtr
from torch_dtr import testing


def feature_bank():
    layer, bank = torch.nn.Linear(4 * WIDTH, WIDTH), None
    for i in range(40):
        y = layer(torch.randn(ROWS, 4 * WIDTH))
        bank = y.new_zeros(40, ROWS, WIDTH) if bank is None else bank
        bank[i] = y
    return bank


def predictions():
    head = torch.randn(8 * WIDTH, 2)
    return [torch.randn(ROWS, 8 * WIDTH) @ head for _ in range(5)]


def sampler():
    x = batch()
    for _ in range(60):
        x = x * 0.9 + batch() * 0.1
    return x


def sampler_in_place():
    x = batch().sin()
    for _ in range(60):
        x.mul_(0.9).add_(batch(), alpha=0.1)
    return x


def widened_noise():
    return [torch.randn(ROWS, WIDTH // 4).repeat(1, 4) for _ in range(30)]


def refilled_buffer():
    buffer, kept = batch(), []
    for _ in range(20):
        kept.append(buffer.normal_().repeat(3, 1))
    return kept


def numpy_batches():
    return [torch.from_numpy(batch().numpy()).repeat(2, 1) for _ in range(20)]


def numpy_noise():
    h, array = batch(), batch().numpy()
    for _ in range(3):
        h = h + torch.tensor(array)
    return h


def copied_batches():
    source = batch()  # A deep copy's storage has a Python object.
    return [copy.deepcopy(source).repeat(2, 1) for _ in range(10)]


def recurrent():
    cell, h = torch.nn.GRUCell(WIDTH, WIDTH), None
    for _ in range(400):
        h = cell(torch.randn(64, WIDTH), h)
    if h.requires_grad:
        h.sum().backward()
    return h.detach()


def generate():
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=64,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt = torch.randint(3, 64, (32, 8))
    return model.generate(
        prompt, max_new_tokens=20, do_sample=True, pad_token_id=0, eos_token_id=None
    )


LOOPS = [
    feature_bank,
    predictions,
    sampler,
    sampler_in_place,
    widened_noise,
    refilled_buffer,
    numpy_batches,
    numpy_noise,
    copied_batches,
    recurrent,
    generate,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_runs_just_above_its_plain_peak(loop, mode):
    def run():
        torch.manual_seed(0)
        with mode():
            return loop()

    want = run()
    before = dtr.memory_allocated("cpu")
    limit = before + int(1.02 * (plain_peak(run) - before))
    with budget(limit) as limited:
        got = run()
        assert limited.stats.evictions == 0
    assert_same_bits(got, want)
    assert limited.stats.peak_bytes <= limit


def test_history_goes_before_a_program_that_evicts_is_refused():
    x = batch()
    with budget(room_for(4.2)) as run:
        spare = [x.sin() for _ in range(8)]
        wide = torch.randn(ROWS, WIDTH // 2).repeat(1, 4)
        sums = wide.cumsum(0)  # It runs whole, so there is room for both only without the noise.
        assert not dtr.is_checkpoint(wide)
        del wide, sums
        assert_same_bits(spare[0], x.sin())
    assert run.stats.recomputed_ops > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_history_piles_up_behind_a_large_cache(mode):
    sizes = []
    with budget(None), mode():
        cache = torch.ones(1 << 23).sin()
        for _ in range(5000):
            cache[:2048] = cache[:2048].cos()
            sizes.append(testing.history_size())
    assert max(sizes) < 5000


@pytest.mark.parametrize("steps", [700, 1000, 1300])
def test_a_long_rnn_fits_while_its_last_state_is_held(steps):
    cell, x, h = torch.nn.GRUCell(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH), None
    with budget(room_for(steps * 0.056), max_slowdown=math.inf) as run:
        for _ in range(steps):
            h = cell(x, h)
        h.sum().backward()
    assert run.stats.recomputed_ops > 0


def test_paused_results_are_plain_and_their_memory_counts():
    model, x = network(), batch()
    want = model(x).detach()
    with budget(room_for(6)) as run:
        early = [x.sin() for _ in range(4)]
        size = testing.history_size()
        with dtr.paused(), torch.no_grad():
            with dtr.paused():
                pass
            output, kept = model(x), [x.cos() for _ in range(3)]
            assert testing.history_size() == size
            assert not any(map(dtr.is_checkpoint, [output, *kept]))
            assert any(map(dtr.is_evicted, early))
            assert not dtr.is_checkpoint(early[0].add_(1))
            with pytest.raises(dtr.BudgetExceeded, match="%  paused"):
                x.repeat(3, 1)
        del kept
        assert dtr.is_checkpoint(x.sin())
    assert_same_bits([output, early[0], early[1]], [want, x.sin() + 1, x.sin()])
    assert run.stats.recomputed_ops > 0


def test_paused_decorates_and_passes_gradients():
    model, x = network(), batch()
    loss_of(model(x)).backward()
    want = gradients(model)
    model.zero_grad()
    with budget(room_for(11)) as run:
        h = dtr.paused()(model[:2])(x)
        assert not dtr.is_checkpoint(h)
        loss_of(model[2:](h)).backward()
    assert_same_bits(gradients(model), want)
    assert run.stats.recomputed_ops > 0
    with pytest.raises(TypeError, match="inside it"):
        dtr.paused()(lambda: (yield))


def test_a_refusal_in_backward_frees_the_step():
    class Greedy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad.repeat(100, 1))

    model, x = network(), batch()
    before = dtr.memory_allocated("cpu")
    with budget(room_for(12)) as run:
        for _ in range(2):
            # The sum's other branch waits in autograd's queue when the error comes.
            with pytest.raises(dtr.BudgetExceeded):
                (model(x) + Greedy.apply(model[0](x))).sum().backward()
            model.zero_grad()
            assert dtr.memory_allocated("cpu") == before
        loss_of(model(x)).backward()
    assert run.stats.recomputed_ops > 0


def test_a_refusal_in_an_optimizer_does_not_stop_the_recording():
    weight, x = torch.nn.Parameter(batch()), batch()
    weight.grad = batch()
    with budget(room_for(1.5)):
        with pytest.raises(dtr.BudgetExceeded):
            torch.optim.Adam([weight]).step()
        assert dtr.evict(x.sin())


@pytest.mark.parametrize("work", ["training", "a growing cache", "large and then small tensors"])
def test_the_process_takes_little_more_than_the_limit(work):
    run_script(
        f"""
        import time

        def kibibytes(name):
            return int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])

        def train(rows):
            model(torch.randn(rows, 128, 128)).square().mean().backward()

        @torch.no_grad()
        def grow(rows):
            caches = [torch.ones(1, 1024) for _ in range(8)]
            for _ in range(3 * rows):
                caches = [torch.cat([cache, cache[:1].expand(16, -1).sin()]) for cache in caches]

        def scatter(rows):
            for elements in (1 << 18, 3500):
                len([torch.ones(elements) for _ in range(rows * 750_000 // elements)])

        torch.set_num_threads(1)
        layers = (nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(8))
        model, room = nn.Sequential(*layers), 50 << 20
        step = {{"training": train, "a growing cache": grow}}.get({work!r}, scatter)
        step(1)
        Path("/proc/self/clear_refs").write_text("5")
        before = kibibytes("VmRSS")
        with budget(dtr.memory_allocated("cpu") + room) as run:
            for rows in (16, 13, 16):
                step(rows)
        assert run.stats.peak_bytes > run.stats.limit_bytes - room / 10
        assert (kibibytes("VmHWM") - before) * 1024 < room * 1.15
        while (kibibytes("VmRSS") - before) * 1024 > room / 4:  # The pages go back afterwards.
            time.sleep(0.1)
        """,
        env={key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")},
    )
