"""Lets torch.save write offloaded tensors from where they are.

Its pickler is given a stand-in for each, which is saved with the device of the original.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import serialization

from .._fallback import NotUnderstoodError
from .._native import _C
from .._patching import patch
from .host_views import HostViews

_TAGGER_PRIORITY = 9  # Before the CPU's.


@functools.cache
def install() -> None:
    patch(
        serialization,
        "",
        "torch.save brings all offloaded tensors back at once",
        _save=_from_copies,
    )
    serialization.register_package(
        _TAGGER_PRIORITY, lambda storage: getattr(storage, "_dtr_device", None), lambda *_: None
    )


def _from_copies(save: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(save)
    if not {"pickle_module", "pickle_protocol"} <= signature.parameters.keys():
        raise NotUnderstoodError("it has other parameters")

    def save_from_copies(*args: Any, **kwargs: Any) -> None:
        call, views = signature.bind(*args, **kwargs), HostViews()
        call.arguments["pickle_module"] = _with_stand_ins(
            call.arguments["pickle_module"], call.arguments["pickle_protocol"], views
        )
        try:
            save(*call.args, **call.kwargs)
        finally:
            views.clear()  # The pickler's class holds them until the next garbage collection.

    return save_from_copies


def _with_stand_ins(pickle_module: Any, protocol: int, views: HostViews) -> Any:
    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if type(value) is torch.Tensor and (stand_in := find_stand_in(value)) is not None:
                return stand_in.__reduce_ex__(protocol)
            inherited = getattr(super(), "reducer_override", None)
            return inherited(value) if inherited else NotImplemented

    def find_stand_in(tensor: torch.Tensor) -> torch.Tensor | None:
        if (view := views.find_storage(tensor)) is None:
            return None
        view._dtr_device = str(tensor.device)  # type: ignore[attr-defined]
        stand_in = _C.lay_over_host_storage(view, tensor)
        vars(stand_in).update(vars(tensor))
        return stand_in.requires_grad_(tensor.requires_grad)

    return types.SimpleNamespace(**{**vars(pickle_module), "Pickler": Pickler})
