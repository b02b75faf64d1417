"""Custom operators stay resident until `allow_replay` names them."""

import contextlib

import pytest
import torch
from limited_training import assert_exact_under_limit

import torch_dtr as dtr
from examples import custom_operator


class Counted:
    def __init__(self, kernel):
        self.kernel, self.calls = kernel, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.kernel(*arguments)


@contextlib.contextmanager
def defined(kernel, schema="(Tensor x) -> Tensor", key="CPU"):
    with torch.library._scoped_library("dtr_test", "FRAGMENT") as library:
        library.define("op" + schema)
        library.impl("op", kernel, key)
        yield torch.ops.dtr_test.op


def tracking():
    return dtr.budget(None, device="cpu")


@pytest.fixture(params=["defined before the budget", "defined inside the budget"])
def define(request):
    """Defines the operator and opens a budget, in either order, until the test ends."""
    with contextlib.ExitStack() as stack:

        def define_operator(*arguments, **options):
            if "inside" in request.param:
                stack.enter_context(tracking())
            operator = stack.enter_context(defined(*arguments, **options))
            if "before" in request.param:
                stack.enter_context(tracking())
            return operator

        yield define_operator


@pytest.fixture
def x():
    return torch.randn(64, 64)


def test_example_is_exact_under_a_limit():
    assert_exact_under_limit(lambda: lambda: [custom_operator.gradient_of_chain()])


def test_resident_by_default_between_recomputed_neighbours(define, x):
    expected = x.cos().sin().exp()
    kernel = Counted(torch.sin)
    operator = define(kernel)
    before = x.cos()
    assert dtr.evict(before)
    result = operator(before)
    after = result.exp()
    assert not dtr.evict(result)
    assert dtr.evict(after)
    assert torch.equal(after, expected)
    assert kernel.calls == 1


@pytest.mark.parametrize(
    "name",
    [lambda op: op, lambda op: op.default, lambda _: "dtr_test::op"],
    ids=["packet", "overload", "text"],
)
def test_replayed_once_allowed(define, name, x):
    kernel = Counted(torch.sin)
    operator = define(kernel)
    dtr.allow_replay(name(operator))
    result = operator(x)
    assert dtr.evict(result)
    assert torch.equal(result, x.sin())
    assert kernel.calls == 2


def test_replay_draws_the_same_numbers_and_leaves_the_generator_alone(define, x):
    torch.manual_seed(0)
    expected = [x + torch.rand_like(x), torch.rand(4), torch.rand(4)]
    operator = define(lambda x: x + torch.rand_like(x))
    dtr.allow_replay(operator)
    torch.manual_seed(0)
    result, drawn = operator(x), torch.rand(4)
    assert dtr.evict(result)
    assert all(map(torch.equal, [result.clone(), drawn, torch.rand(4)], expected))


@pytest.mark.parametrize("allowed", [False, True])
def test_declared_write_leaves_earlier_results_recomputable(define, allowed, x):
    def double(tensor):
        tensor.mul_(2)

    expected = [x.sin().exp(), x.sin() * 2]
    operator = define(double, "(Tensor(a!) x) -> ()")
    if allowed:
        dtr.allow_replay(operator)
    written = x.sin()
    earlier = written.exp()
    assert dtr.evict(earlier)
    operator(written)
    assert dtr.evict(written) == allowed
    assert all(map(torch.equal, [earlier, written], expected))


def test_replay_does_not_write_state_twice(define, x):
    counter = torch.zeros(())
    kernel = Counted(lambda x, counter: x * counter.add_(1))
    operator = define(kernel, "(Tensor x, Tensor(a!) counter) -> Tensor")
    dtr.allow_replay(operator)
    results = [operator(x, counter) for _ in range(2)]
    assert all(dtr.evict(result) for result in results)
    assert all(map(torch.equal, results, [x, x * 2]))
    assert (counter.item(), kernel.calls) == (2, 4)


def test_composite_operator_needs_no_permission(define, x):
    kernel = Counted(lambda x: x.sin().exp())
    result = define(kernel, key="CompositeImplicitAutograd")(x)
    assert dtr.evict(result)
    assert torch.equal(result, x.sin().exp())
    assert kernel.calls == 1


def test_permission_ends_with_the_definition(x):
    with tracking():
        with defined(torch.sin) as operator:
            dtr.allow_replay(operator)
            assert dtr.evict(operator(x))
        with defined(torch.add, "(Tensor x, Tensor y) -> Tensor") as operator:
            assert not dtr.evict(operator(x, x))
            dtr.allow_replay(operator)
            result = operator(x, x)
            assert dtr.evict(result)
            assert torch.equal(result, x + x)


def test_unknown_operators_are_refused():
    with pytest.raises(ValueError, match="no operator 'dtr_test::missing'"):
        dtr.allow_replay("dtr_test::missing")
    with pytest.raises(TypeError, match="is no operator"):
        dtr.allow_replay(torch.sin)
