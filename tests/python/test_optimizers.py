"""However an optimizer is written, a budget keeps none of its old gradients or state alive."""

import pytest
import torch
from limited_training import assert_exact_under_limit, model_state, run_limited
from support import budget
from torch import nn

import torch_dtr as dtr

WIDTH = 64


def in_place(parameter, state):
    if not state:
        state += [torch.zeros_like(parameter.data), torch.zeros_like(parameter.data)]
    gradient = parameter.grad.data
    state[0].mul_(0.9).add_(gradient, alpha=0.1)
    state[1].mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    parameter.data.addcdiv_(state[0], state[1].sqrt().add_(1e-8), value=-1e-3)


def out_of_place(parameter, state):
    first, second = state or [torch.zeros_like(parameter.data)] * 2
    first = 0.9 * first + 0.1 * parameter.grad
    state[:] = [first, 0.99 * second + 0.01 * first * first]
    parameter.data = parameter.data - 1e-3 * state[0] / (state[1].sqrt() + 1e-8)


def hand_written(update, mode):
    def make(parameters):
        states = {parameter: [] for parameter in parameters}

        def step(closure):
            closure()
            with mode():
                for parameter, state in states.items():
                    update(parameter, state)

        return step

    return make


STYLES = {
    "in place through .data": hand_written(in_place, torch.enable_grad),
    "out of place through .data": hand_written(out_of_place, torch.enable_grad),
    "out of place under no_grad": hand_written(out_of_place, torch.no_grad),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, history_size=4).step,
}


def training(style, rows):
    def prepare():
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(16))
        )
        step, x = STYLES[style](model.parameters()), torch.randn(rows, WIDTH)

        def closure():
            model.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            return loss

        def train():
            for _ in range(6):
                step(closure)
            return model_state(model)

        return train

    return prepare


@pytest.mark.parametrize("style", STYLES)
def test_the_peak_without_a_limit_is_the_plain_one(style):
    prepare = training(style, rows=16)
    tracked = run_limited(prepare, None)[2]
    assert tracked <= run_limited(prepare, None, min_bytes=2**40)[2] * 1.01


@pytest.mark.parametrize("style", STYLES)
def test_activations_are_still_evicted(style):
    assert_exact_under_limit(training(style, rows=4096))


def test_only_what_follows_from_gradients_stays_plain_after_backward():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with budget(None):
        layer(x).sum().backward()
        optimizer.step()
        doubled = layer.weight.grad * 2
        assert not dtr.is_checkpoint(doubled.sin())
        assert dtr.is_checkpoint(dtr.checkpoint(doubled))
        with torch.no_grad():
            assert dtr.is_checkpoint(layer(x))
        assert dtr.is_checkpoint(layer(doubled))


def test_a_teacher_is_recorded_though_its_input_and_its_student_follow_from_gradients():
    student, teacher = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    x = torch.randn(WIDTH, WIDTH, requires_grad=True)
    with budget(None):
        student(x).sum().backward()
        student.weight.data.sub_(student.weight.grad)
        with torch.no_grad():
            teacher.weight.lerp_(student.weight, 0.01)
            assert dtr.is_checkpoint(teacher(x).tanh())
            assert dtr.is_checkpoint(teacher(x + x.grad.sign()).tanh())


def test_a_forward_pass_is_noticed_where_no_argument_requires_grad():
    weight = torch.randn(WIDTH, WIDTH)
    with budget(None):
        for _ in range(2):
            result, pull_back = torch.func.vjp(lambda w: (w * 2).sin(), weight)
            assert dtr.is_checkpoint(result)
            (gradient,) = pull_back(torch.ones_like(result), create_graph=False)
            weight = weight - gradient
