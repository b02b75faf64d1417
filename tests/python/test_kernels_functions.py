"""allow_replay on an autograd.Function whose kernels take raw pointers, and on patterns."""

import ctypes

import numpy as np
import pytest
import torch
from support import assert_replays_exactly, assert_same_bits, batch, budget, run_python

import torch_dtr as dtr


def raw(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def allowed(function):
    dtr.allow_replay(function)
    return function


@allowed
class Exponential(torch.autograd.Function):
    """Saves a view, its output and a noisy attribute. Its backward pass overwrites the last."""

    @staticmethod
    def forward(ctx, x, options):
        flat = x.view(-1)
        y, ctx.noise = torch.empty_like(flat), torch.rand_like(flat)
        np.exp(raw(flat) * options["factor"] + raw(ctx.noise), out=raw(y))
        ctx.save_for_backward(flat, y)
        ctx.factor = options["factor"]
        ctx.mark_non_differentiable(mask := x > 0)
        return y.view(x.shape), mask

    @staticmethod
    def backward(ctx, gradient, _):
        flat, y = ctx.saved_tensors
        dense = gradient.contiguous()
        raw(ctx.noise)[:] += raw(dense) * raw(y) * ctx.factor + raw(flat)
        return ctx.noise.view(gradient.shape), None


@allowed
class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


@allowed
class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raw(x)[:] *= 2
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@allowed
class UnderAutocast(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return (x @ torch.eye(x.shape[1])).float()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        return gradient


LAYERS = {
    "Exponential": lambda h: Exponential.apply(h, {"factor": 0.5})[0],
    "ThroughNumpy": ThroughNumpy.apply,
    "InPlace": InPlace.apply,
    "UnderAutocast": torch.autocast("cpu")(UnderAutocast.apply),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_forward_pass_is_one_replayable_operator(name):
    def program():
        h = x = batch().requires_grad_()
        earlier = []
        for _ in range(2):
            h = h.sin()
            earlier.append(h + 1)
            h = LAYERS[name](h)
            assert dtr.is_evicted(h) == dtr.is_evicted(earlier[-1])
        h.square().sum().backward()
        return h, x.grad, earlier

    assert f"function::{name}" in assert_replays_exactly(program)


def test_a_saved_output_that_is_changed_through_its_view_is_still_refused():
    with budget(None):
        y = LAYERS["Exponential"](batch().requires_grad_())
        y.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified inplace"):
            y.sum().backward()


def test_an_array_that_is_kept_keeps_its_memory():
    @allowed
    class KeepsArray(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.array = x.detach().numpy()
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.from_numpy(ctx.array)

    def program():
        x = batch().requires_grad_()
        KeepsArray.apply(x.sin().cos()).exp().sum().backward()
        return x.grad

    with pytest.warns(UserWarning, match="KeepsArray: the ndarray"):
        assert_replays_exactly(program)


def test_a_replay_sees_the_arguments_and_ctx_that_the_first_run_saw():
    @allowed
    class Base(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, shape, settings):
            ctx.shape, ctx.settings, ctx.metadata["seen"] = x.shape, settings, True
            factor = ctx.factor * weight.factor * isinstance(weight, torch.nn.Parameter)
            y = x * weight * (factor * shape.numel())
            y.label = "scaled"
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.shape.numel() * ctx.settings["late"], None, None, None

    class Child(Base):
        @staticmethod
        def forward(ctx, *args):
            ctx.factor = 3
            return Base.forward(ctx, *args)

    def program():
        x, weight, settings = batch().requires_grad_(), torch.nn.Parameter(batch()), {"late": 1}
        weight.factor = 2
        y = Child.apply(x.sin(), weight, x.shape, settings)
        assert y.label == "scaled"
        assert dtr.is_evicted(y) == dtr.is_evicted(x + 1)
        settings["late"] = 5
        y.square().sum().backward()
        return y, x.grad

    assert_replays_exactly(program)


def test_an_unannounced_write_is_made_safe_or_named():
    def make():
        @allowed
        class Sneaky(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.mul_(2) + 1

        return Sneaky

    def program():
        x = batch().sin()
        earlier, plain = x + 1, batch()
        return earlier, make().apply(x), x, make().apply(plain), plain

    assert_replays_exactly(program)
    with budget(None):
        x = torch.zeros(4096)
        x[7] = 1  # Where no sample of its bytes would show the change.
        earlier = x + 1
        assert dtr.evict(earlier)
        make().apply(x)
        with pytest.raises(RuntimeError, match="changed or freed"):
            earlier.sum()


def test_an_argument_that_may_change_keeps_the_result_resident():
    @allowed
    class ReadsModule(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            y = torch.empty_like(x)
            raw(y)[:] = raw(x) * module.training
            return y

    x = batch()
    with budget(None), pytest.warns(UserWarning, match="ReadsModule.*Tanh argument"):
        y = ReadsModule.apply(x, torch.nn.Tanh())
        assert not dtr.evict(y)
    assert_same_bits(y, x)


def test_dynamo_still_traces_the_function(quick_compiler):
    def program():
        x = batch().requires_grad_()
        compiled(x).sum().backward()
        return x.grad

    compiled = torch.compile(
        lambda x: UnderAutocast.apply(x.sin()).exp(), backend="aot_eager", fullgraph=True
    )
    assert_replays_exactly(program)


def define_sine(name):
    operator = torch.library.custom_op(name, mutates_args=(), schema="(Tensor x) -> Tensor")
    return operator(lambda x: x.sin())


def test_a_pattern_covers_what_matches_now_and_later():
    early, other = define_sine("patterned::fused_early"), define_sine("patterned::other")
    dtr.allow_replay("patterned::fused_*")
    late = define_sine("patterned::fused_late")
    with budget(None):
        assert [dtr.evict(sine(batch())) for sine in (early, late, other)] == [True, True, False]


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        ("*", ValueError, "namespace::"),
        ("c10d::*", ValueError, "never replayed"),
        (torch.autograd.Function, TypeError, "has no forward"),
        (torch.nn.Linear, TypeError, "autograd.Function"),
    ],
)
def test_what_cannot_be_allowed(bad, error, text):
    with pytest.raises(error, match=text):
        dtr.allow_replay(bad)


def test_the_launcher_allows_what_the_script_defines(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch, torch_dtr
class Fused(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.numpy() * 2))
def define(name):
    return torch.library.custom_op(name, mutates_args=(), schema="(Tensor x) -> Tensor")(torch.sin)
kernels = Fused.apply, define("one::sine"), define("many::sine"), define("one::other")
print([torch_dtr.evict(kernel(torch.ones(4096))) for kernel in kernels])
""")
    flags = [f"--allow-replay={name}" for name in ("Fused", "one::sine", "many::*", "Fusd")]
    done = run_python("-m", "torch_dtr", "--budget=none", "--device=cpu", *flags, script)
    assert done.stdout.strip() == "[True, True, True, False]"
    assert done.stderr.count("nothing has matched") == 1
    assert "--allow-replay Fusd" in done.stderr
