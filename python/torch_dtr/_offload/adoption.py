"""The option offload_model: takes up each weight as it is made, loaded, moved or run.

A model that is larger than its device never exists there whole, so this cannot wait for the model.
"""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from .._adapters import lightning, loading, modules, transformers
from .._native import _C
from .._patching import patch
from . import owners
from .tensors import is_large_buffer, is_weight, weights_of, with_parts

# Where the last few weights were put. Their makers still held them then, which kept them in memory.
_recent_places: deque[tuple[weakref.ref[nn.Module], str]] = deque(maxlen=4)


@functools.cache
def install() -> None:
    owners.install()
    loading.install()
    lightning.install()
    transformers.load_weight_by_weight()
    modules.on_model_call = _adopt_module
    register_module_parameter_registration_hook(functools.partial(_on_registration, is_weight))
    register_module_buffer_registration_hook(functools.partial(_on_registration, is_large_buffer))
    without_it = "A model must fit its device when it is moved or copied"
    patch(nn, "Module", without_it, _apply=_moving_weight_by_weight, __setstate__=_adopting_copy)
    without_it = "A lazy module's weights must fit their device in its first forward pass"
    patch(nn.parameter, "UninitializedTensorMixin", without_it, materialize=_adopting_materialized)
    without_it = "An optimizer's state must fit its device when it is loaded"
    patch(torch, "optim.Optimizer", without_it, load_state_dict=_adopting_loaded_state)


def adopt_all_that_exist() -> None:
    """For a budget that opens with no room left, and so could not even reach its model's call."""
    for found in gc.get_objects():
        if issubclass(type(found), nn.Module) and "_buffers" in vars(found):
            _allow_own_weights(found)
        elif issubclass(type(found), Optimizer) and "state" in vars(found):
            _adopt_state(found)


def adopt_optimizer(optimizer: Optimizer) -> None:
    """With its weights, which need not belong to any module."""
    if _C.offloads_models():
        owners.add(optimizer)
        adopt_weights(weight for group in optimizer.param_groups for weight in group["params"])


def adopt_weights(weights: Iterable[torch.Tensor]) -> None:
    if _C.offloads_models():
        _C.keep_offloading(with_parts(weight for weight in weights if is_weight(weight)))


def _is_adopting() -> bool:
    return not torch.compiler.is_compiling() and _C.offloads_models()


def _adopt_module(module: nn.Module) -> None:
    if not owners.has(module) and _C.offloads_models():
        owners.add(module)
        owners.allow(module)


def _adopt_state(optimizer: Optimizer) -> None:
    owners.add(optimizer)
    owners.allow(optimizer)


def _allow_own_weights(module: nn.Module) -> None:
    _C.keep_offloading(with_parts(weights_of(module, recurse=False)))


def _on_registration(
    counts: Callable[[torch.Tensor], bool],
    module: nn.Module,
    name: str,
    tensor: torch.Tensor | None,
) -> None:
    # What a forward pass stores in its module is an activation.
    if tensor is None or not _is_adopting() or _C.current_site() != 0 or not counts(tensor):
        return
    earlier = [_find_weight(owner(), place) for owner, place in _recent_places]
    _recent_places.append((weakref.ref(module), name))
    _C.keep_offloading(with_parts([*earlier, tensor]))


def _find_weight(module: nn.Module | None, name: str) -> torch.Tensor | None:
    if module is None:
        return None
    weight = module._parameters.get(name, module._buffers.get(name))
    return weight if weight is not None and is_weight(weight) else None


def _moving_weight_by_weight(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Behind `to`, `cuda`, `half` and the like. PyTorch calls it for each submodule too."""

    def apply_and_adopt(self: nn.Module, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _is_adopting():
            return apply(self, fn, *args, **kwargs)
        converter = fn if isinstance(fn, _Converter) else _Converter(fn)
        _allow_own_weights(self)
        result = apply(self, converter, *args, **kwargs)
        _allow_own_weights(self)
        return result

    return apply_and_adopt


class _Converter:
    """Takes up the weights that have been converted, as one module may own many."""

    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._convert = convert
        self._recent: deque[torch.Tensor] = deque(maxlen=2)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        _C.keep_offloading(with_parts(self._recent))
        if isinstance(tensor, nn.Parameter) and is_weight(tensor):
            self._recent.append(tensor)
        return self._convert(tensor)

    def __repr__(self) -> str:
        return repr(self._convert)  # By this, torchmetrics tells a cast from a move.


def _adopting_copy(set_state: Callable[..., None]) -> Callable[..., None]:
    def set_state_and_adopt(self: nn.Module, state: Any) -> None:
        set_state(self, state)
        if _is_adopting():
            _allow_own_weights(self)

    return set_state_and_adopt


def _adopting_materialized(materialize: Callable[..., None]) -> Callable[..., None]:
    def materialize_and_adopt(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        materialize(self, *args, **kwargs)
        if _is_adopting() and isinstance(self, nn.Parameter):
            adopt_weights([self])

    return materialize_and_adopt


def _adopting_loaded_state(load: Callable[..., None]) -> Callable[..., None]:
    def load_and_adopt(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        if _is_adopting():
            _adopt_state(self)

    return load_and_adopt
