"""What training scripts do. Each must give plain PyTorch's bits within the limit."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    ROWS,
    WIDTH,
    assert_exact,
    assert_same_bits,
    batch,
    budget,
    gradients,
    loss_of,
    network,
    room_for,
    run_python,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dtr as dtr
from torch_dtr import testing


def exact_with_layer(between, activations=10, depth=16):
    """Checks a step of a network that calls `between(h, index)` after each linear layer."""

    def program(scope):
        model, x = network(depth), batch()
        with scope():
            h = x
            for index, (linear, activation) in enumerate(model):
                h = activation(between(linear(h), index))
            loss = loss_of(h)
            del h
            loss.backward()
        return loss.detach(), gradients(model)

    assert_exact(program, activations)


def write_through_views(h, _):
    h[:, ::2].neg_()
    h.t()[3] = 0.5
    h.view(4, -1).narrow(0, 1, 2).mul_(1.5)
    return h


def change_layout_in_place(h, _):
    return h.t_().unsqueeze_(1).squeeze_(1).t_()


def write_with_out(h, _):
    scale = torch.empty_like(h)
    torch.sigmoid(h.detach(), out=scale)
    return h * scale


def split_and_sort(h, _):
    left, right = h.chunk(2, dim=1)
    return torch.cat([right.sort(dim=1).values, left], dim=1)


def conjugate(h, _):
    z = torch.view_as_complex(h.view(ROWS, -1, 2))
    return torch.view_as_real(z.conj() * (0.5 + 1j)).flatten(1) + z.conj().imag.repeat(1, 2)


def edit_data(h, index):
    h.data.mul_(0.5)
    if index == 7:
        h.data = h.data.round()
    return h


def read_outside(h, index):
    if index == 3:
        assert len(h[0].tolist()) == WIDTH
        assert str(h)
    if index == 9:
        h.detach().numpy()[::2] *= -1
    return h


def round_trip(h, index):
    if index != 2:
        return h
    testing.evict_all()
    restored = pickle.loads(pickle.dumps(h.detach())) + copy.deepcopy(h.detach())
    return h + restored * torch.from_dlpack(h.detach())


def multiply_by_sparse(h, index):
    return (
        h + torch.sparse.mm(torch.eye(16).to_sparse(), h.view(16, -1)).view_as(h)
        if index == 4
        else h
    )


def autocast(h, _):
    with torch.autocast("cpu", torch.bfloat16):
        return h + F.linear(h, torch.eye(WIDTH)).float()


def other_settings(h, _):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        ratio = h.detach().mul(9).int() / 7
    finally:
        torch.set_default_dtype(default)
    return h * ratio.float()


def infer(h, _):
    with torch.inference_mode():
        gate = h.detach().sigmoid().add_(1)
    return h * gate.clone()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = (x * 2).clamp_(-3, 3)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * (ctx.saved_tensors[0].abs() < 3)


LAYERS = {
    "dropout": lambda h, _: F.dropout(h, 0.3),
    "rrelu": lambda h, index: F.rrelu(h, training=True, inplace=index % 2 == 0),
    "noise": lambda h, _: h * torch.randn_like(h),
    "own generator": lambda h, index: (
        h * torch.empty_like(h).uniform_(generator=torch.Generator().manual_seed(index))
    ),
    "native dropout": lambda h, _: torch.native_dropout(h, 0.2, True)[0],
    "silu": lambda h, _: F.mish(F.silu(h)),
    "rms norm": lambda h, _: F.rms_norm(h, (WIDTH,)),
    "instance norm": lambda h, _: F.instance_norm(
        h.view(8, 4, -1), torch.zeros(4), torch.ones(4)
    ).view_as(h),
    "custom function": lambda h, _: Doubled.apply(h),
    "vmap": lambda h, _: torch.func.vmap(torch.sin)(h),
    "reentrant checkpoint": lambda h, index: (
        checkpoint(F.dropout, h, use_reentrant=True) if index % 4 == 0 else h
    ),
    "checkpoint": lambda h, index: (
        checkpoint(F.dropout, h, use_reentrant=False) if index % 4 == 0 else h
    ),
    **{
        layer.__name__: layer
        for layer in (
            write_through_views,
            change_layout_in_place,
            write_with_out,
            split_and_sort,
            conjugate,
            edit_data,
            read_outside,
            round_trip,
            multiply_by_sparse,
            autocast,
            other_settings,
            infer,
        )
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    exact_with_layer(LAYERS[name], activations=14)


OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "adam": lambda p: torch.optim.Adam(p, foreach=False),
    "foreach": lambda p: torch.optim.AdamW(p, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "lbfgs": lambda p: torch.optim.LBFGS(p, max_iter=2, history_size=1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accumulation_clipping_and_optimizers_with_outputs_held(name):
    def program(scope):
        model = network(middle=lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)))
        optimizer = OPTIMIZERS[name](model.parameters())
        batches, outputs = [batch(), batch()], []

        def closure():
            optimizer.zero_grad()
            for x in batches:
                outputs[:] = [model(x)]
                loss = loss_of(outputs[0])
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        with scope():
            for _ in range(3):
                optimizer.step(closure)
        states = [
            t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
        ]
        assert not any(map(dtr.is_checkpoint, states))
        return model.state_dict(), outputs[0].detach(), states

    assert_exact(program, activations=20)


def test_an_optimizer_step_after_the_block_does_not_change_evicted_outputs():
    def program(scope):
        model, x = network(), batch()
        with scope():
            output = model(x)
            loss_of(output).backward()
            dtr.evict(output)
        torch.optim.SGD(model.parameters(), lr=1).step()
        return output.detach()

    assert_exact(program)


def test_a_parameter_takes_an_evicted_activation_as_its_data():
    def program(scope):
        model, x, parameter = network(), batch(), nn.Parameter(torch.empty(0))
        with scope():
            early = model[:2](x)
            loss = loss_of(model[2:](early))
            dtr.evict(early)
            parameter.data = early
            del early
            (loss + parameter.square().sum()).backward()
        return parameter.detach(), parameter.grad, gradients(model)

    assert_exact(program, activations=10)


def test_double_backward_and_retained_graphs():
    def program(scope):
        model, x = network(8), batch().requires_grad_()
        with scope():
            output = model(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            slope.square().sum().backward(retain_graph=True)
            loss_of(output).backward()
        return x.grad, gradients(model)

    assert_exact(program, activations=20)


def test_forward_mode_and_function_transforms():
    def program(scope):
        model, x = network(), batch()
        with scope():
            _, tangent = torch.func.jvp(model[:2], (x,), (x,))
            slope = torch.func.grad(lambda v: loss_of(model(v)))(x).detach()
            return tangent.sum().item(), slope

    assert_exact(program, activations=16)


def test_hooks_fire_once_and_modified_saved_tensors_are_still_rejected():
    def program(scope):
        model, x, calls = network(), batch(), []
        model[3].register_forward_hook(lambda *_: calls.append(0))
        model[3].register_full_backward_hook(lambda *_: calls.append(1))
        with scope():
            loss_of(model(x)).backward()
            output = model(x)
            output.add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                output.sum().backward()
        return calls, gradients(model)

    assert_exact(program)


def test_weights_that_are_freed_and_refilled_around_their_use():
    def program(scope):
        model, x = network(), batch()
        with scope():
            h = x
            for linear, activation in model:
                h = linear(h)
                storage, saved = linear.weight.untyped_storage(), linear.weight.detach().clone()
                storage.resize_(0)

                def refill(_, storage=storage, saved=saved, weight=linear.weight):
                    storage.resize_(saved.nbytes)
                    weight.data.copy_(saved)

                h.register_hook(refill)
                h = activation(h)
            loss_of(h).backward()
        return gradients(model)

    assert_exact(program, activations=11)


def test_sparse_gradients():
    def program(scope):
        table, model = nn.Embedding(50, WIDTH, sparse=True), network()
        with scope():
            loss_of(model(table(torch.arange(ROWS) % 50))).backward()
        assert table.weight.grad.is_sparse
        return table.weight.grad.to_dense(), gradients(model)

    assert_exact(program)


@pytest.mark.parametrize("changed", ["onednn", "threads", "precision"])
def test_settings_that_change_between_forward_and_replay(changed):
    x, weight = torch.randn(4, 16, 32, 32), torch.randn(16, 16, 3, 3)

    def forward():
        features = F.conv2d(x, weight, padding=1)
        return features.view(-1, 512).t() @ features.view(-1, 512) * features.view(1, -1).sum(1)

    torch.set_num_threads(2)
    want = forward()
    with testing.evict_everything(device="cpu") as run:
        got = forward()
    if changed == "threads":
        torch.set_num_threads(1)
    onednn, precision = torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.enabled = changed != "onednn"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16" if changed == "precision" else precision
    try:
        assert dtr.is_evicted(got)
        assert_same_bits(got, want)
        assert torch.backends.mkldnn.enabled == (changed != "onednn")
        assert torch.get_num_threads() == (1 if changed == "threads" else 2)
    finally:
        torch.backends.mkldnn.enabled = onednn
        torch.backends.mkldnn.matmul.fp32_precision = precision
    assert run.stats.recomputed_ops > 0


def test_a_batch_buffer_that_is_refilled_between_forward_and_backward():
    def program(scope):
        model, buffer = network(), np.ones((ROWS, WIDTH), np.float32)
        with scope():
            loss = loss_of(model(torch.from_numpy(buffer) * torch.arange(WIDTH)))
            buffer[:] = 2
            loss.backward()
        return gradients(model)

    assert_exact(program, activations=10)


def test_a_saved_run_holds_nothing_of_ours_and_resumes_exactly(tmp_path):
    def build():
        model = network(middle=lambda: nn.Dropout(0.1))
        return model, torch.optim.Adam(model.parameters())

    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            output = model(batch())
            loss_of(output).backward()
            optimizer.step()
        return output.detach()

    def saved(model, optimizer, output):
        file = io.BytesIO()
        state = [model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), output]
        torch.save(state, file)
        return file.getvalue()

    def load(data):
        return torch.load(io.BytesIO(data), weights_only=True)

    torch.manual_seed(0)
    model, optimizer = build()
    plain_file = saved(model, optimizer, train(model, optimizer, 2))
    train(model, optimizer, 2)
    want = model.state_dict()

    torch.manual_seed(0)
    model, optimizer = build()
    with budget(room_for(14)) as run:
        file = saved(model, optimizer, train(model, optimizer, 2))
        model, optimizer = build()
        weights, state, rng, _ = load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.set_rng_state(rng)
        train(model, optimizer, 2)
    assert run.stats.recomputed_ops > 0
    assert_same_bits(model.state_dict(), want)
    assert len(file) == len(plain_file)
    assert_same_bits(load(file)[3], load(plain_file)[3])
    (tmp_path / "run.pt").write_bytes(file)
    run_python(
        "-c",
        "import sys, torch; torch.load('run.pt'); assert 'torch_dtr' not in sys.modules",
        cwd=tmp_path,
    )
