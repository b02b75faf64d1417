"""Stand-ins for offloaded tensors, over their copies, for libraries that save a whole model.

They ask each tensor for its memory before they write any, which would bring all back at once.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._native import _C


class HostViews:
    """Tensors that share a storage get stand-ins that share one too."""

    def __init__(self) -> None:
        self._views: dict[int, torch.UntypedStorage | None] = {}
        self._originals: list[torch.Tensor] = []  # So that no other storage gets their numbers.

    def find_storage(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        """None for a tensor that is to be read where it is."""
        if not _C.is_offloadable(tensor):
            return None
        number = _C.storage_number(tensor)
        if number not in self._views:
            self._originals.append(tensor)
            self._views[number] = _C.view_on_host(tensor)
        return self._views[number]

    def clear(self) -> None:
        """A view keeps its copy's memory taken, even after the tensor has changed."""
        self._views.clear()
        self._originals.clear()

    def stand_in_for(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and (view := self.find_storage(value)) is not None:
            return _C.lay_over_host_storage(view, value)
        return value


def with_stand_ins(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function whose first argument is a dictionary of tensors, which it only reads."""

    def call_with_stand_ins(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], dict):
            views = HostViews()
            args = {name: views.stand_in_for(value) for name, value in args[0].items()}, *args[1:]
        return function(*args, **kwargs)

    return call_with_stand_ins
