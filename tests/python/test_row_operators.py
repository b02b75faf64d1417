"""Each operator that may run by rows, against its whole run; on an accelerator if there is one."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from device_values import note_comparison
from support import assert_same_bits
from torch.utils._pytree import tree_map

from tests.operator_sweep.pointwise import compare_by_rows, tagged_operators
from tests.operator_sweep.snapshots import first_difference, snapshot
from torch_dtr.testing import tile_everything

aten = torch.ops.aten
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error")  # Also that of a failed self-check.


def labels_for(x):
    rows, width = x.shape
    labels = torch.arange(rows) * 7919 % width
    return labels.masked_fill(torch.arange(rows) % 5 == 3, -100).to(x.device)


def index_for(x):
    rows = torch.arange(x[..., 0].numel()).view(*x.shape[:-1], 1)
    return (rows * 7919 % x.shape[-1]).to(x.device)


def loss_backward(x, y, reduction):
    upstream = y[:, 0] if reduction == 0 else y[0, 0]
    return [upstream, x, labels_for(x), None, reduction, -100, y[1, 1].abs()]


def slice_backward(x, dim):
    sizes = list(x.shape)
    sizes[dim] += 3
    return [x, sizes, dim % x.dim(), 1, sizes[dim] - 2, 1]


def unary(x, y):
    return [[x]]


def positive(x, y):
    return [[x.abs()]]


def binary(x, y):
    row, column, sample = y[(0,) * (y.dim() - 1)], y[..., :1], y[..., :1, :1]
    others = y, y.float(), row, column, sample, (sample * 999).long(), 0.37
    return [[x, other] for other in others]


def with_number(x, y):
    return [[x, 0.37], [x, 30]]


def pair(x, y):
    return [[x, y]]


def along_rows(x, y):
    return [[x, [-1], True], [x, [x.dim() - 1], False]]


def masked(x, y):
    return [[x, y > 0, -1e4]]


def scattered(x, y):
    return [[x, -1, index_for(x), y[..., :1]]]


def reduced(*options):
    return lambda x, y: [[x, y, reduction, *options] for reduction in range(3)]


def loss_gradient(*options):
    return lambda x, y: [
        [y if reduction == 0 else y.flatten()[0], x, y, reduction, *options]
        for reduction in range(3)
    ]


def written(arguments):
    return lambda x, y: [[first.clone(), *rest] for first, *rest in arguments(x, y)]


# For each operator, the lists of arguments to make of two tensors.
CALLS = {
    **dict.fromkeys(["add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"], binary),
    **dict.fromkeys(["add_.Tensor", "sub_.Tensor", "mul_.Tensor", "div_.Tensor"], written(binary)),
    **dict.fromkeys(["add.Scalar", "sub.Scalar", "rsub.Scalar"], with_number),
    **dict.fromkeys(["mul.Scalar", "div.Scalar"], with_number),
    **dict.fromkeys(["neg", "exp", "tanh", "relu", "clone", "sigmoid", "silu", "gelu"], unary),
    **dict.fromkeys(["exp_", "tanh_"], written(unary)),
    **dict.fromkeys(["log", "sqrt", "rsqrt"], positive),
    **dict.fromkeys(["tanh_backward", "sigmoid_backward", "silu_backward", "gelu_backward"], pair),
    **dict.fromkeys(["_softmax", "_log_softmax"], lambda x, y: [[x, -1, False]]),
    **dict.fromkeys(
        ["_softmax_backward_data", "_log_softmax_backward_data"],
        lambda x, y: [[x, y, -1, x.dtype]],
    ),
    **dict.fromkeys(["sum.dim_IntList", "mean.dim", "logsumexp", "amax"], along_rows),
    "xlogy.Tensor": lambda x, y: [[x, y.abs()]],
    "masked_fill.Scalar": masked,
    "masked_fill_.Scalar": written(masked),
    "where.self": lambda x, y: [[x > 0, x, y]],
    "_to_copy": lambda x, y: [[x, {"dtype": to}] for to in (torch.float32, torch.bfloat16)],
    "pow.Tensor_Scalar": lambda x, y: [[x, 2], [x, 3.0], [x.abs(), 0.7]],
    "clamp": lambda x, y: [[x, -0.0, 2.0]],
    "threshold_backward": lambda x, y: [[x, y, 0]],
    "gather": lambda x, y: [[x, -1, index_for(x)]],
    "scatter_add": scattered,
    "scatter_add_": written(scattered),
    "native_layer_norm": lambda x, y: [[x, x.shape[-1:], y.flatten()[: x.shape[-1]], None, 1e-5]],
    "nll_loss_forward": lambda x, y: [
        [x, labels_for(x), None, reduction, -100] for reduction in range(3) if x.dim() == 2
    ],
    "nll_loss_backward": lambda x, y: [
        loss_backward(x, y, reduction) for reduction in range(3) if x.dim() == 2
    ],
    **dict.fromkeys(["leaky_relu", "hardswish", "log_sigmoid_forward"], unary),
    **dict.fromkeys(["hardsigmoid_backward", "hardswish_backward", "mish_backward"], pair),
    **dict.fromkeys(["softshrink_backward", "hardshrink_backward"], lambda x, y: [[x, y, 0.5]]),
    **dict.fromkeys(["argmax", "max.dim"], lambda x, y: [[x, -1, True], [x, -1, False]]),
    **dict.fromkeys(["smooth_l1_loss", "huber_loss"], reduced(1.5)),
    **dict.fromkeys(["smooth_l1_loss_backward", "huber_loss_backward"], loss_gradient(1.5)),
    "rsub.Tensor": pair,
    "amin": along_rows,
    "log_sigmoid_backward": lambda x, y: [[y, x, aten.log_sigmoid_forward(x)[1]]],
    "softplus_backward": lambda x, y: [[x, y, 1.5, 5]],
    "elu_backward": lambda x, y: [[x, 1.5, 1, 1, False, y]],
    "leaky_relu_backward": lambda x, y: [[x, y, 0.1, False]],
    "hardtanh_backward": lambda x, y: [[x, y, -1, 1]],
    "mse_loss": reduced(),
    "mse_loss_backward": loss_gradient(),
    "binary_cross_entropy_with_logits": lambda x, y: [
        [x, y.sigmoid(), *weights, reduction]
        for weights, reduction in [
            ((None, None), 1),
            ((y, None), 0),
            ((None, y.flatten()[: x.shape[-1]]), 2),
        ]
    ],
    "binary_cross_entropy": lambda x, y: [[x.sigmoid(), y.sigmoid(), None, r] for r in range(3)],
    "binary_cross_entropy_backward": lambda x, y: [[x, x.sigmoid(), y.sigmoid(), None, 0]],
    "new_zeros": lambda x, y: [[x[..., :1], x.shape]],
    "slice_backward": lambda x, y: [slice_backward(x, -2), slice_backward(x, -1)],
}

LAYOUTS = {
    "contiguous": torch.randn,
    "shifted rows": lambda shape: torch.randn(*shape[:-2], shape[-2] + 1, shape[-1])[..., 1:, :],
    "part of each row": lambda shape: torch.randn(*shape[:-1], shape[-1] + 5)[..., 2:-3],
    "second axis last": lambda shape: torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1),
    "expanded columns": lambda shape: torch.randn(*shape[:-1], 1).expand(shape),
    "expanded rows": lambda shape: torch.randn(*shape[:-2], 1, shape[-1]).expand(shape),
    "transposed": lambda shape: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT,
}
# The larger ones are shared among threads.
SHAPES = [(53, 9), (97, 1031), (2, 51, 257), (192, 704), (1, 64, 128), (2, 1, 50, 64)]
TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def on_device(tensor, dtype):
    """With the same strides and offset."""
    whole = torch.empty(0).set_(tensor.untyped_storage()).mul(4).to(DEVICE, dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def call(name, arguments):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    has_options = isinstance(arguments[-1], dict)
    result = operator(*arguments[:-1], **arguments[-1]) if has_options else operator(*arguments)
    return tree_map(lambda tensor: (tensor.cpu(), tensor.stride()), result)


def test_every_rule_is_tried_here():
    source = (Path(__file__).parents[2] / "src/operators/row_rules.cpp").read_text()
    rules = source[source.index("Rules make_rules") : source.index("return rules;")]
    tagged = {operator.name().removeprefix("aten::") for operator in tagged_operators()}
    only_split = {"mm", "addmm", "bmm", "sum", "mean"}  # See test_split.py.
    assert set(re.findall(r'"([\w.]+)"', rules)) - tagged - only_split <= set(CALLS)


def test_every_pointwise_operator_runs_by_rows_with_the_same_bits():
    found = {op.name(): compare_by_rows(op, DEVICE) for op in tagged_operators()}
    assert {name: differing for name, (_, _, differing) in found.items() if differing} == {}
    assert [name for name, (accepted, tiled, _) in found.items() if accepted and not tiled] == []
    assert sum(tiled > 0 for _, tiled, _ in found.values()) > 250


def test_a_write_does_not_change_what_its_later_tiles_are_made_from():
    x = torch.randn(512, 64, device=DEVICE)

    def program():
        written = x @ x[:64]
        return written.add_(written * written[0]).cpu()

    want = program()
    with tile_everything(device=DEVICE) as run:
        assert_same_bits(program(), want)
    assert run.stats.tiled_ops > 0


@pytest.mark.parametrize("name", CALLS)
def test_tiles_give_the_bits_of_a_whole_run(name):
    note_comparison()
    torch.manual_seed(0)
    tiled = 0
    thread_counts = itertools.cycle([1, 2, 3] if DEVICE.type == "cpu" else [1])
    for shape, dtype, make in itertools.product(SHAPES, TYPES, LAYOUTS.values()):
        torch.set_num_threads(next(thread_counts))
        x, y = (on_device(make(shape), dtype) for _ in range(2))
        for whole, by_rows in zip(CALLS[name](x, y), CALLS[name](x, y), strict=True):
            want = snapshot(call(name, whole))
            with tile_everything(device=DEVICE) as run:
                assert not first_difference(want, snapshot(call(name, by_rows)))
            tiled += run.stats.tiled_ops > 0
    assert tiled >= len(TYPES)
