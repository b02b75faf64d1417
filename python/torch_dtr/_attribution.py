"""Tells the library which module is running, and which tensors are weights or optimizer state.

Global module hooks would do, but torch.compile warns of them and traces them. So while a budget is
open, the function behind `Module.__call__` gets other code. It stays the same function, which is
what Dynamo looks for.
"""

import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from ._kernels.untraced import skipped, untraced
from ._native import _C

_call: Any = nn.Module._wrapped_call_impl
_plain_call = types.FunctionType(_call.__code__, _call.__globals__, closure=_call.__closure__)
# The new code runs with the globals of that function, and finds this module there too.
_torch_dtr: Any = sys.modules[__name__]

_sites: dict[int, int] = {}  # By the id of a module.
_watches: dict[int, weakref.ref[nn.Module]] = {}  # They remove those ids.
# Of the outermost modules: its owner and its id. swap_tensors refuses a tensor that has a weakref.
_first_weights: dict[int, tuple[weakref.ref[nn.Module], int]] = {}
on_new_weights: Callable[[], None] | None = None  # For a model that is first seen, or has changed.
_budgets = 0
_budgets_lock = threading.Lock()


@skipped
def _call_in_site(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _torch_dtr._plain_call(self, *args, **kwargs)
    outer = _torch_dtr._enter(self)
    try:
        return _torch_dtr._plain_call(self, *args, **kwargs)
    finally:
        _torch_dtr._C.return_to_site(outer)


@contextmanager
def naming_modules() -> Iterator[None]:
    _count_budgets(1)
    try:
        yield
    finally:
        _count_budgets(-1)


@untraced
def _count_budgets(change: int) -> None:
    global _budgets  # noqa: PLW0603
    with _budgets_lock:
        _budgets += change
        _call.__globals__["_torch_dtr"] = _torch_dtr
        if not _plain_call.__closure__:  # Else this torch is not one that we know.
            _call.__code__ = (_call_in_site if _budgets else _plain_call).__code__


@untraced
def _enter(module: nn.Module) -> int:
    key = id(module)
    if key not in _sites:
        _name_tree(module)
    elif key in _first_weights:  # Moving or loading a model gives its weights other storages.
        owner, first_id = _first_weights[key]
        first = _first_weight_of(owner())
        if first is None or id(first) != first_id or not _C.is_noted(_local(first)):
            _name_tree(module)
    return _C.enter_site(_sites[key])


_add_site = cache(_C.add_site)


def _name_tree(root: nn.Module) -> None:
    """A module that is called inside another, but is no part of it, renames nothing."""
    modules = _list_modules(root)
    renames = _C.current_site() == 0
    for path, module in modules:
        key, kind = id(module), type(module).__name__
        if key not in _sites:
            _watches[key] = weakref.ref(module, lambda _, key=key: _forget(key))  # type: ignore[misc]
        if renames or key not in _sites:
            _sites[key] = _add_site(
                f"{path} ({kind})" if path else kind, 0 if path else len(modules)
            )
        _first_weights.pop(key, None)
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for weight in (*_own(module, "_parameters"), *_own(module, "_buffers")):
            if isinstance(weight, torch.Tensor):
                _C.note_weight(_local(weight), _sites[key], weight.requires_grad, is_table)
        for weight in _own(module, "_parameters"):
            if isinstance(weight, nn.Parameter) and weight.is_leaf and weight.grad is not None:
                _C.note_gradient(_local(weight.grad))
    owner = next((module for _, module in modules if _first_weight_of(module) is not None), None)
    if owner is not None:
        _first_weights[id(root)] = weakref.ref(owner), id(_first_weight_of(owner))
        if renames and on_new_weights is not None:
            on_new_weights()


def _first_weight_of(module: nn.Module | None) -> torch.Tensor | None:
    weights = [] if module is None else _own(module, "_parameters")
    return next((weight for weight in weights if isinstance(weight, torch.Tensor)), None)


def _list_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like named_modules(), which a model may override, and which needs hashable modules."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = path, module
            children = list(vars(module).get("_modules", {}).items())
            pending += [(f"{path}.{n}" if path else n, child) for n, child in reversed(children)]
    return list(found.values())


def _own(module: nn.Module, table: str) -> list[Any]:
    """TorchScript's tables have no values()."""
    return [value for _, value in vars(module).get(table, {}).items()]


def _forget(key: int) -> None:
    for table in (_sites, _watches, _first_weights):
        table.pop(key, None)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def note_parameter_group(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """For the state that the optimizer will make. AdamW takes two moments and a temporary."""
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    states = int(bool(group.get("momentum"))) if is_sgd else 3
    for weight in group["params"]:
        _C.note_optimized_weight(_local(weight), states, weight.requires_grad)


def note_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """It is made all at once, so the first tensor tells whether there is anything new."""
    tensors = (
        _local(value)
        for state in optimizer.state.values()
        if isinstance(state, dict)
        for value in state.values()
        if isinstance(value, torch.Tensor) and value.dim() > 0
    )
    first = next(tensors, None)
    if first is not None and not _C.is_noted(first):
        for tensor in (first, *tensors):
            _C.note_optimizer_state(tensor)
