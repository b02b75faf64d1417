"""Manual control of single tensors and operators."""

import torch

from ._kernels.functions import allow_function
from ._native import _C


def checkpoint(tensor: torch.Tensor) -> torch.Tensor:
    """An evictable, differentiable copy of the tensor, or the tensor if it is one already."""
    return _C.checkpoint(tensor)


def decheckpoint(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, differentiable alias of the tensor, which is pinned to that end."""
    return _C.decheckpoint(tensor)


def is_checkpoint(tensor: torch.Tensor) -> bool:
    """Whether the tensor can be evicted, or could until it was pinned."""
    return _C.is_checkpoint(tensor)


def is_evicted(tensor: torch.Tensor) -> bool:
    """Whether the tensor holds no memory now. Asking does not recompute it."""
    return _C.is_evicted(tensor)


def pin(tensor: torch.Tensor) -> None:
    """Recomputes the tensor if need be, and keeps it resident for good."""
    _C.pin(tensor)


def evict(tensor: torch.Tensor) -> bool:
    """Frees the tensor's memory until it is next used. False if it cannot be recomputed."""
    return _C.evict(tensor)


def allow_replay(operator: object) -> None:
    """Lets the results of a custom operator or an autograd.Function be evicted.

    This promises that it has no effect beyond its results and declared writes, and gives the same
    bits for the same arguments and state of the default generator. A function declares its writes
    with `ctx.mark_dirty`, and its backward pass promises nothing.

    Args:
        operator: "namespace::name", a pattern such as "namespace::*", `torch.ops.namespace.name`
            or one of its overloads, what `torch.library.custom_op` returned, or a subclass of
            `torch.autograd.Function`.
    """
    if isinstance(operator, type) and issubclass(operator, torch.autograd.Function):
        allow_function(operator)
        return
    if isinstance(operator, torch.library.CustomOpDef):
        operator = operator._opoverload
    if isinstance(operator, torch._ops.OpOverload):
        operator = operator.overloadpacket
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = operator._qualified_op_name
    if not isinstance(operator, str):
        raise TypeError(
            f"{operator!r} is no operator; pass a custom_op, its 'namespace::name', a pattern such "
            "as 'namespace::*', or a subclass of torch.autograd.Function"
        )
    _C.allow_replay(operator)
