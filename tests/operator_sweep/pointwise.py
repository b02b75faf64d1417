"""Runs each operator that PyTorch tags as pointwise by rows, beside its whole run.

PyTorch's own samples are too small to have rows, so the arguments are made from each schema.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_dtr.testing import tile_everything

Layout = Callable[[Callable[..., torch.Tensor]], torch.Tensor]
LAYOUTS: list[Layout] = [
    lambda make: make(192, 704),  # Shared among threads.
    lambda make: make(2, 51, 128)[:, 1:],  # With gaps.
    lambda make: make(1, 51, 128)[:, 1:],  # Dense, with a stride that is not.
    lambda make: make(2, 1, 64).expand(2, 50, 64),
    lambda make: make(53, 77),  # With a rest in each row.
]
NUMBERS = {"int": 2, "SymInt": 2, "float": 0.75, "number": 1.5, "bool": False, "str": "floor"}
MASKS = ("condition", "mask")


def tagged_operators() -> Iterator[Any]:
    """Composite ones reach us as their parts, and those with `out` always run whole."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, name_in_space = name.partition("::")
        packet, _, overload = name_in_space.partition(".")
        if space != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            continue
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        schema = operator._schema
        if (
            torch.Tag.pointwise in operator.tags
            and not any(argument.is_out for argument in schema.arguments)
            and str(schema.returns[0].type) == "Tensor"
        ):
            yield operator


def make_arguments(
    operator: Any,
    layout: Layout,
    dtype: torch.dtype,
    device: str,
    other_rows: Callable[[torch.Tensor], torch.Tensor],
) -> dict[str, Any]:
    generator, tensors = torch.Generator().manual_seed(0), 0

    def make(*shape: int, is_mask: bool = False) -> torch.Tensor:
        numbers = torch.rand(shape, generator=generator) * 3 - 0.5
        return (numbers > 1 if is_mask or dtype == torch.bool else numbers.to(dtype)).to(device)

    arguments: dict[str, Any] = {}
    for argument in operator._schema.arguments:
        kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
        if kind == "Tensor":
            tensor = layout(partial(make, is_mask=argument.name in MASKS))
            arguments[argument.name] = other_rows(tensor) if tensors else tensor
            tensors += 1
        elif not argument.has_default_value() or argument.name in ("min", "rounding_mode"):
            arguments[argument.name] = NUMBERS[kind]
    return arguments


def results_of(operator: Any, arguments: dict[str, Any]) -> list[tuple[tuple[int, ...], bytes]]:
    results = tree_leaves(call(operator, arguments))
    return [(r.stride(), r.cpu().contiguous().view(torch.uint8).numpy().tobytes()) for r in results]


def call(operator: Any, arguments: dict[str, Any]) -> Any:
    schema = operator._schema.arguments
    named = {a.name: arguments[a.name] for a in schema if a.kwarg_only and a.name in arguments}
    return operator(
        *(arguments.get(a.name, a.default_value) for a in schema if not a.kwarg_only), **named
    )


def compare_by_rows(operator: Any, device: str) -> tuple[int, int, list[tuple[int, torch.dtype]]]:
    """Returns how many calls PyTorch accepts, how many ran by rows, and those whose bits differ."""
    accepted, tiled, differing = 0, 0, []
    types = torch.float32, torch.bfloat16, torch.bool
    others = (lambda same: same), (lambda tensor: tensor[..., :1, :1])
    for (number, layout), dtype, other in itertools.product(enumerate(LAYOUTS), types, others):
        whole, by_rows = (make_arguments(operator, layout, dtype, device, other) for _ in range(2))
        try:
            want = results_of(operator, whole)
        except (RuntimeError, TypeError):
            continue
        with tile_everything(device=device) as run:
            if results_of(operator, by_rows) != want:
                differing.append((number, dtype))
        accepted += dtype != torch.bool
        tiled += run.stats.tiled_ops > 0
    return accepted, tiled, differing
