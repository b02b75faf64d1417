"""Runs an optimizer's update for a few weights at a time.

A `foreach` or fused update reads all of its state in one operator, which would need it all in
memory. Each optimizer of torch.optim passes lists to a function that treats every weight by itself,
such as `torch.optim.adam.adam`. Calling that for slices of the lists gives the same bits, but for
what list_decisions.py sees to.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .._attribution import _local
from .._native import _C
from . import list_decisions

_PIECES = 32  # At least, if no weight is larger than such a piece.

_seen_kinds: set[type] = set()
_running = threading.local()


def allow(values: Iterable[object]) -> None:
    """Passes the tensors among them to the library; of a DTensor, this rank's shard."""
    _C.offload([_local(value) for value in values if isinstance(value, torch.Tensor)])


def prepare(optimizer: Optimizer, offloads_state: bool) -> None:
    """For an update that is about to begin."""
    _running.offloads_state = offloads_state
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.optim") and kind not in _seen_kinds:
            _seen_kinds.add(kind)
            names, name = _place_of_update(kind)
            if callable(update := names.get(name)):
                names[name] = _in_pieces(update)


def finish() -> bool:
    """Returns whether an update had been prepared. One that has failed is still so."""
    return vars(_running).pop("offloads_state", None) is not None


def _place_of_update(kind: type) -> tuple[dict[str, Any], str]:
    if kind is torch.optim.SparseAdam:
        return vars(sys.modules["torch.optim._functional"]), "sparse_adam"
    step = inspect.unwrap(vars(kind).get("step", len))
    return getattr(step, "__globals__", {}), kind.__name__.lower()


def _in_pieces(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def update_in_pieces(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not args or not _needs_pieces(args[0]):
            update(*args, **kwargs)
            return
        count = len(args[0])
        arguments = [*enumerate(args), *kwargs.items()]
        # The first two are the weights and their gradients.
        lists = {key: value for key, value in arguments if _is_list_of(count, value)}
        rows = list(zip(*lists.values(), strict=True))
        added = list_decisions.settle(rows, kwargs, is_sgd=update.__name__ == "sgd")
        if added is None:
            update(*args, **kwargs)
            return
        for piece in _slices(args[0]):
            weights = [weight for weight in args[0][piece] if _C.is_offloadable(_local(weight))]
            own = dict(zip(lists, map(list, zip(*rows[piece], *added, strict=True)), strict=True))
            update(
                *(own.get(place, value) for place, value in enumerate(args)),
                **{key: own.get(key, value) for key, value in kwargs.items()},
            )
            for key, whole in lists.items():
                whole[piece] = own[key][: len(rows[piece])]  # SGD puts its new state into its list.
            state = [value for whole in list(lists.values())[2:] for value in whole[piece]]
            # This takes up new state, and whatever a sparse operator has borrowed.
            allow([*weights, *state] if _running.offloads_state else weights)

    return update_in_pieces


def _needs_pieces(weights: list[torch.Tensor]) -> bool:
    if not weights or not _C.is_offloading() or not hasattr(_running, "offloads_state"):
        return False
    return bool(_running.offloads_state) or any(_C.is_offloadable(_local(w)) for w in weights)


def _is_list_of(count: int, value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) == count
        # SparseAdam counts its steps in numbers.
        and all(item is None or isinstance(item, torch.Tensor | int) for item in value)
    )


def _slices(weights: list[torch.Tensor]) -> Iterator[slice]:
    sizes = [_local(weight).numel() * weight.itemsize for weight in weights]
    most, first, size_so_far = sum(sizes) // _PIECES, 0, 0
    for index, size in enumerate(sizes):
        if index > first and size_so_far + size > most:
            yield slice(first, index)
            first, size_so_far = index, 0
        size_so_far += size
    yield slice(first, len(sizes))
