"""Runs an optimizer's update for a few weights at a time.

A `foreach` or fused update reads all of its state in one operator, which would need it all in
memory. Each optimizer of torch.optim passes lists to a function that treats every weight by itself,
such as `torch.optim.adam.adam`. Calling that for slices of the lists gives the same bits.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .._native import _C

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
            names = getattr(inspect.unwrap(vars(kind).get("step", len)), "__globals__", {})
            if callable(update := names.get(kind.__name__.lower())):
                names[kind.__name__.lower()] = _in_pieces(update)


def _in_pieces(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def update_in_pieces(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not args or not _needs_pieces(args[0]):
            update(*args, **kwargs)
            return
        count = len(args[0])
        arguments = {**dict(enumerate(args)), **kwargs}
        lists = [key for key, value in arguments.items() if _is_list_of(count, value)]
        for piece in _slices(args[0]):
            sliced = {**arguments, **{key: arguments[key][piece] for key in lists}}
            update(*(sliced[i] for i in range(len(args))), **{key: sliced[key] for key in kwargs})
            for key in lists:
                arguments[key][piece] = sliced[key]  # SGD puts its new state into its list.
            if _running.offloads_state:
                # The first two lists are the weights and their gradients.
                allow(value for key in lists[2:] for value in sliced[key])

    return update_in_pieces


def _needs_pieces(weights: list[torch.Tensor]) -> bool:
    if not _C.is_offloading() or not hasattr(_running, "offloads_state"):
        return False
    return bool(_running.offloads_state) or any(_C.is_offloadable(_local(w)) for w in weights)


def _is_list_of(count: int, value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) == count
        and all(item is None or isinstance(item, torch.Tensor) for item in value)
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


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)
