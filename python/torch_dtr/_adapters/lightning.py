"""Keeps Lightning from holding a second copy of an offloaded model in the host's memory.

It would do so three times: to build a checkpoint, to resume from one, and when it ends.
"""

import functools
import uuid
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .._native import _C
from .._patching import after_import, patch
from . import loading

# The library is published under two sets of names.
_PACKAGES = {"lightning.fabric": "lightning.pytorch", "lightning_fabric": "pytorch_lightning"}

_offloading_strategies: weakref.WeakSet[Any] = weakref.WeakSet()
_is_staying = ContextVar("is_staying", default=False)  # During the teardown of one of those.


@functools.cache
def install() -> None:
    for fabric, trainers in _PACKAGES.items():
        after_import(f"{fabric}.plugins.io.torch_io", _patch_saving)
        after_import(f"{fabric}.utilities.device_dtype_mixin", _patch_modules)
        after_import(f"{trainers}.strategies.strategy", _patch_strategies)
        after_import(f"{trainers}.trainer.connectors.checkpoint_connector", _patch_resuming)


def note_offloading(strategy: Any) -> None:
    """For a callback, whose budget has ended by the teardown that follows an exception."""
    _offloading_strategies.add(strategy)


def _patch_saving(module: ModuleType) -> None:
    def saving_without_a_buffer(_: Callable[..., None]) -> Callable[..., None]:
        return lambda checkpoint, path: _save(checkpoint, module.get_filesystem(path), str(path))

    without_it = "Lightning builds each checkpoint in the host's memory"
    patch(module, "", without_it, _atomic_save=saving_without_a_buffer)


def _save(checkpoint: object, filesystem: Any, path: str) -> None:
    """An older file stays until the new one is whole."""
    if "file" not in filesystem.protocol:
        with filesystem.transaction, filesystem.open(path, "wb") as file:
            torch.save(checkpoint, file)
        return
    # A local transaction would go through /tmp, which may be memory.
    target = Path(filesystem._strip_protocol(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _patch_resuming(module: ModuleType) -> None:
    without_it = "Lightning loads a whole checkpoint into the host's memory"
    patch(module, "_CheckpointConnector", without_it, resume_start=_mapping, resume_end=_unmapping)


def _mapping(start: Callable[..., None]) -> Callable[..., None]:
    def start_from_mapped_file(self: Any, *args: Any, **kwargs: Any) -> None:
        self._dtr_mapped = loading.MappedStorages()
        with self._dtr_mapped.collecting():
            start(self, *args, **kwargs)

    return start_from_mapped_file


def _unmapping(end: Callable[..., None]) -> Callable[..., None]:
    def end_and_unmap(self: Any, *args: Any, **kwargs: Any) -> None:
        end(self, *args, **kwargs)
        if mapped := vars(self).pop("_dtr_mapped", None):
            mapped.copy_the_living()

    return end_and_unmap


_MOVES_TO_THE_HOST = "Lightning moves the model into the host's memory when it ends"


def _patch_strategies(module: ModuleType) -> None:
    patch(module, "Strategy", _MOVES_TO_THE_HOST, teardown=_staying_offloaded)
    patch(module, "", _MOVES_TO_THE_HOST, _optimizers_to_device=_unless_staying)


def _patch_modules(module: ModuleType) -> None:
    patch(module, "_DeviceDtypeModuleMixin", _MOVES_TO_THE_HOST, cpu=_unless_staying)


def _staying_offloaded(teardown: Callable[..., None]) -> Callable[..., None]:
    def teardown_in_place(self: Any) -> None:
        before = _is_staying.set(_C.offloads_models() or self in _offloading_strategies)
        try:
            teardown(self)
        finally:
            _is_staying.reset(before)

    return teardown_in_place


def _unless_staying(move: Callable[..., Any]) -> Callable[..., Any]:
    def move_unless_staying(moved: Any, *args: Any, **kwargs: Any) -> Any:
        return moved if _is_staying.get() else move(moved, *args, **kwargs)

    return move_unless_staying
