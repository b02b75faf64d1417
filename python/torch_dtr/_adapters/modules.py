"""nn.Module: tells the library which module is running, and which tensors are its weights.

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
from torch.compiler import is_dynamo_compiling  # noqa: F401 (read through _torch_dtr)

from .. import _notices
from .._native import _C
from .._patching import patch
from .._untraced import skipped, untraced
from .dtensor import local_shard

_plain_call: Any = None  # A copy of that function as PyTorch has it.
# The new code runs with the globals of that function, and finds this module there too.
_torch_dtr: Any = sys.modules[__name__]
enter_inner_site, return_to_site = _C.enter_inner_site, _C.return_to_site

_sites: dict[int, int] = {}  # By the id of a module.
_watches: dict[int, weakref.ref[nn.Module]] = {}  # They remove those ids.
# Of the outermost modules: its owner and its id. swap_tensors refuses a tensor that has a weakref.
_first_weights: dict[int, tuple[weakref.ref[nn.Module], int]] = {}
on_model_call: Callable[[nn.Module], None] | None = (
    None  # For one that is no part of a running one.
)
on_new_weights: Callable[[], None] | None = None  # For a model that is first seen, or has changed.
_budgets = 0
_restore_call: Callable[[], None]
_budgets_lock = threading.Lock()


@skipped
def _call_in_site(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    ours = _torch_dtr
    if ours.is_dynamo_compiling():
        return ours._plain_call(self, *args, **kwargs)
    key = id(self)
    needs_checks = key in ours._first_weights
    outer = ours.enter_inner_site(0 if needs_checks else ours._sites.get(key, 0))
    outer = outer or ours._enter(self)
    try:
        return ours._plain_call(self, *args, **kwargs)
    finally:
        ours.return_to_site(outer)


@contextmanager
def naming_modules() -> Iterator[None]:
    _count_budgets(1)
    try:
        yield
    finally:
        _count_budgets(-1)


def is_any_budget_open() -> bool:
    return _budgets > 0


@untraced
def _count_budgets(change: int) -> None:
    global _budgets, _restore_call  # noqa: PLW0603
    with _budgets_lock:
        _budgets += change
        if _budgets == 0:
            _restore_call()
        elif _budgets == change:
            without_it = (
                "Explanations name no modules, and offloaded weights that were read stay in memory"
            )
            _restore_call = patch(
                nn, "Module._wrapped_call_impl", without_it, __code__=_code_that_names
            )


def _code_that_names(code: types.CodeType) -> types.CodeType:
    global _plain_call  # noqa: PLW0603
    names = nn.Module._wrapped_call_impl.__globals__
    names["_torch_dtr"] = _torch_dtr
    if _plain_call is None:
        _plain_call = types.FunctionType(code, names)
    return _call_in_site.__code__


@untraced
def _enter(module: nn.Module) -> int:
    if torch.compiler.is_compiling():  # As torch.export does, with fake weights.
        return _C.current_site()
    if torch._C._current_graph_task_id() != -1:
        _notices.on_call_in_backward(module)
    key = id(module)
    if on_model_call is not None and (key not in _sites or _C.current_site() == 0):
        on_model_call(module)
    if key not in _sites:
        _name_tree(module)
    elif key in _first_weights:  # Moving or loading a model gives its weights other storages.
        owner, first_id = _first_weights[key]
        first = _first_weight_of(owner())
        if first is None or id(first) != first_id or not _C.is_noted(local_shard(first)):
            _name_tree(module)
    return _C.enter_site(_sites[key])


_add_site = cache(_C.add_site)


def _name_tree(root: nn.Module) -> None:
    """A module that is called inside another, but is no part of it, renames nothing."""
    modules = _list_modules(root)
    renames = _C.current_site() == 0
    is_replicated = isinstance(root, nn.parallel.DistributedDataParallel)
    for path, module in modules:
        key, kind = id(module), type(module).__name__
        if key not in _sites:
            _notices.on_new_module(module)
            _watches[key] = weakref.ref(module, lambda _, key=key: _forget(key))  # type: ignore[misc]
        if renames or key not in _sites:
            _sites[key] = _add_site(
                f"{path} ({kind})" if path else kind, 0 if path else len(modules)
            )
        _first_weights.pop(key, None)
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for weight in (*_own(module, "_parameters"), *_own(module, "_buffers")):
            if isinstance(weight, torch.Tensor):
                shard = local_shard(weight)
                _C.note_weight(shard, _sites[key], weight.requires_grad, is_table)
                if is_replicated or shard is not weight:
                    _C.note_distribution(shard, is_replicated, shard is not weight)
        for weight in _own(module, "_parameters"):
            if isinstance(weight, nn.Parameter) and weight.is_leaf and weight.grad is not None:
                _C.note_gradient(local_shard(weight.grad))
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
