"""Every lasting change that the package makes to Python's side of the process.

docs/internals/design.md lists them, with those of the library.
"""

import atexit
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _kernels, _offload
from ._attribution import note_optimizer_state, note_parameter_group
from ._explanation import give_refusals_explanations
from ._fsdp import hook_parameter_groups
from ._kernels.imports import after_import
from ._native import _C

_EXIT_PAUSE_SECONDS = 0.02


def install() -> None:
    _wrap_silent_writers()
    _kernels.install()
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", hook_parameter_groups)
    if not _C.CAN_WATCH_WRITES:
        _announce_compiled_writes()
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)
    _watch_parameter_groups()
    give_refusals_explanations()
    atexit.register(_let_autograd_finish)
    atexit.register(_note_uncaught_exception)
    whole = torch.UntypedStorage(1, device="cpu")
    _C.learn_storage_slices(whole, whole[0:1])


def _wrap_silent_writers() -> None:
    """Some functions of torch's endanger a replay's inputs, and tell nobody."""
    resize, share = torch.UntypedStorage.resize_, torch.UntypedStorage.share_memory_

    # FSDP frees weights this way, also where they could not be suspended.
    @functools.wraps(resize)
    def resize_announced(self: torch.UntypedStorage, size: int) -> Any:
        _C.before_reallocation(self)
        return resize(self, size)

    @functools.wraps(share)
    def share_announced(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        _C.before_reallocation(self)
        shared = share(self, *args, **kwargs)
        _C.after_sharing(self)
        return shared

    torch.UntypedStorage.resize_ = resize_announced  # type: ignore[assignment, method-assign]
    torch.UntypedStorage.share_memory_ = share_announced  # type: ignore[method-assign]
    torch.Tensor.__dlpack__ = _announce_export(torch.Tensor.__dlpack__)  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _announce_export(torch.utils.dlpack.to_dlpack)


def _announce_compiled_writes() -> None:
    """A compiled graph moves the versions of its inputs before it writes them.

    Where versions are how we detect unseen writes, that would look like one.
    """
    increment = torch.autograd.graph.increment_version

    @functools.wraps(increment)
    def increment_announced(tensor: Any) -> None:
        # Other callers may have written already.
        if _C.is_intercepting() and "_aot_autograd" in sys._getframe(1).f_globals.get(
            "__name__", ""
        ):
            tensor = list(tensor)
            for written in tensor:
                _C.before_version_moves(written)
        increment(tensor)

    torch.autograd.graph.increment_version = increment_announced


def _announce_export(export: Callable[..., Any]) -> Any:
    """Another library can write the memory of an exported tensor."""

    @functools.wraps(export)
    def announced(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        capsule = export(data, *args, **kwargs)
        _C.note_exposed(data)
        return capsule

    return announced


def _watch_parameter_groups() -> None:
    """A refusal can allow for an optimizer's state only if it knows of it before the first step."""
    add = torch.optim.Optimizer.add_param_group

    @functools.wraps(add)
    def add_and_note(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        if not torch.compiler.is_compiling():
            note_parameter_group(self, param_group)

    torch.optim.Optimizer.add_param_group = add_and_note  # type: ignore[method-assign]


def _note_uncaught_exception() -> None:
    """For the log of a budget that is never unset."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _C.note_failure(None)


def _before_update(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if torch.compiler.is_compiling():
        return
    note_optimizer_state(optimizer)
    _offload.before_update(optimizer)
    # A closure runs the model, whose results must stay evictable.
    if not any(callable(argument) for argument in (*args[1:], *kwargs.values())):
        _C.on_update_begins()


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        note_optimizer_state(optimizer)
        _offload.after_update(optimizer)
        _C.on_update_ends()


def _let_autograd_finish() -> None:
    """A GPU's autograd thread cleans up after backward() has returned, and needs the GIL for that.

    If the interpreter is exiting by then, the process aborts. That is so in plain PyTorch too, but
    a program would blame its budget.
    """
    if torch.cuda.is_initialized():
        time.sleep(_EXIT_PAUSE_SECONDS)
