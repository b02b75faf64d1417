"""Tells the user, once, of a setting that works against the budget."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from ._native import _C

_CHECKPOINTING = (
    "torch_dtr: {module} runs again during the backward pass, so gradient checkpointing seems to "
    "be on. It recomputes even where the limit has room, and the budget does the same job. Switch "
    "it off: gradient_checkpointing=False, from Transformers 5.23 activation_checkpointing=False "
    "(TRL's default is True), or model.gradient_checkpointing_disable()."
)
_DATA_PARALLEL = (
    "torch_dtr: DataParallel runs {module} on threads of its own, which the budget does not cover, "
    "so nothing of it can be evicted. Use DistributedDataParallel, with torchrun, or one GPU: "
    "CUDA_VISIBLE_DEVICES=0."
)

_given: set[str] = set()
_limited_budgets: list[None] = []  # One entry for each that is open.


@contextlib.contextmanager
def watching_for_checkpoints() -> Iterator[None]:
    _limited_budgets.append(None)
    try:
        yield
    finally:
        _limited_budgets.pop()


def on_call_in_backward(module: nn.Module) -> None:
    is_recomputing = _limited_budgets and torch.is_grad_enabled() and _C.is_intercepting()
    if is_recomputing and not _is_head(module):
        _give(_CHECKPOINTING, module)


def _is_head(module: nn.Module) -> bool:
    """A chunked loss runs its head again too, and that does save what a budget cannot."""
    return isinstance(module, nn.Linear) and module.out_features > 4 * module.in_features


def on_new_module(module: nn.Module) -> None:
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        _give(_DATA_PARALLEL, module.module)
    elif vars(module).get("_is_replica"):
        _give(_DATA_PARALLEL, module)


def _give(notice: str, module: nn.Module) -> None:
    if notice not in _given:
        _given.add(notice)
        warnings.warn(notice.format(module=type(module).__name__), stacklevel=1)
