"""torch.compile inside a budget. The reference is the same compiled model without one."""

import pytest
import torch
from limited_training import assert_exact_under_limit, model_state, run_limited, run_plain
from support import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend

import torch_dtr as dtr
from examples.compiled_blocks import make_model, train
from torch_dtr.testing import evict_everything

pytestmark = pytest.mark.usefixtures("quick_compiler")


def partly_compiled(backend):
    def prepare():
        model = make_model()
        for block in model:
            block.norm = torch.compile(block.norm, backend=backend)
        return lambda: [*train(model, steps=2), *model_state(model)]

    return prepare


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_parts_between_recomputed_ones(backend):
    assert_exact_under_limit(partly_compiled(backend))


def test_first_compiled_inside_a_budget():
    prepare = partly_compiled("aot_eager")
    inside, stats, _ = run_limited(prepare, 32 * 2**20)
    assert stats.recomputed_ops > 0
    assert stats.peak_bytes <= stats.limit_bytes
    assert run_plain(prepare) == inside


def test_compiles_once_outside_budgets_and_once_for_all_of_them():
    counter = CompileCounterWithBackend("aot_eager")
    assert_exact_under_limit(partly_compiled(counter))
    assert counter.frame_count <= 2  # Dynamo guards on the thread's dispatch keys.


def test_whole_model_in_one_graph():
    def prepare():
        model = make_model()[:4]
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        return lambda: [*train(compiled, steps=2), *model_state(model)]

    assert_exact_under_limit(prepare, share=0.7)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_reads_evicted_inputs_and_writes_what_they_came_from(backend):
    @torch.compile(backend=backend)
    def add_to(total, x):
        total.add_(x)

    def program():
        torch.manual_seed(0)
        plain = torch.ones(64, 64)
        tracked = plain.sin()
        before = [plain.exp(), tracked.exp()]
        add_to(tracked, plain.cos())
        add_to(plain, tracked)
        return [*before, plain, tracked]

    expected = program()
    with evict_everything(device="cpu") as run:
        assert_same_bits(program(), expected)
    assert run.stats.recomputed_ops > 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_budget_entered_inside_a_compiled_function(backend):
    @torch.compile(backend=backend)
    def step(x):
        with dtr.budget(None, device="cpu") as run:
            return x.sin().exp(), run

    x = torch.randn(64, 64)
    result, run = step(x)
    assert dtr.evict(result)
    assert_same_bits(result, x.sin().exp())
    assert run.stats.recomputed_ops == 2


def test_default_device_after_compiling():
    """Fake tensors leave a stand-in for CUDA behind, which is no accelerator."""
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with dtr.budget(None):
        assert dtr.evict(torch.ones(64, 64, device=device).sin())
