"""Budgets and their logs."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from ._adapters.modules import naming_modules
from ._adapters.releases import distrust_unchecked_kernels
from ._explanation import Explanation
from ._native import _C, Stats
from ._notices import watching_for_checkpoints
from ._offload import adoption, allow_current_tensors
from ._openers import OpenBlocks, refuse_lazy
from ._options import Device, Limit, LogPath, to_device, to_log_path, to_options
from ._patching import warn_of_failures
from ._untraced import untraced

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Run:
    """One use of a budget."""

    def __init__(self, native: _C.Budget) -> None:
        self._native = native

    @property
    def stats(self) -> Stats:
        """The figures so far. They stay readable after the budget has ended."""
        return self._native.stats()

    def explain(self) -> Explanation:
        """What held the memory at the peak so far, why, and what has been recomputed."""
        return Explanation(self._native.explain())


def _prepare(limit: str | None, options: _C.Options) -> None:
    """Comes right before a budget opens."""
    if options.offload_model:
        adoption.install()
        size = _C.find_limit_bytes(limit, options)
        if size is not None and _C.memory_allocated(options.device) > size - size // 16:
            adoption.adopt_all_that_exist()
    warn_of_failures()
    distrust_unchecked_kernels()
    allow_current_tensors()


@untraced
def _accompany(native: _C.Budget, limit: Limit) -> contextlib.ExitStack:
    """Starts what goes with an open budget on Python's side. Closing the result ends both."""
    stack = contextlib.ExitStack()
    stack.callback(native.close)
    stack.enter_context(naming_modules())
    if limit is not None:
        stack.enter_context(watching_for_checkpoints())
    if native.device().type == "meta":
        from ._adapters.meta import as_on_a_gpu

        stack.enter_context(as_on_a_gpu())
    return stack


@untraced
def _end(companions: contextlib.ExitStack) -> None:
    try:
        companions.close()
    finally:
        warn_of_failures()


class budget(contextlib.ContextDecorator):  # noqa: N801  (reads like torch.no_grad)
    """Holds a device's live tensor bytes under a limit, by evicting tensors and recomputing them.

    A context manager, which gives a `Run`, and a decorator. An option left as None comes from the
    enclosing budget, or else is the default named below.

    Args:
        limit: Bytes, as a number or as text ("2GiB", "512 MB", "1.5g"); a share of all of the
            device's memory ("80%"); "auto" for what the device or the container has room for;
            "min" for the least that a step can have within `max_slowdown`; or None
            to track and log but never evict.
        device: Default: the current accelerator, else the CPU. Other tensors pass through.
        policy: What to evict. Default: "auto".
        strict: Default: True, which raises BudgetExceeded where the limit cannot be met. False
            goes over it by little, and warns once.
        log: A file for the simulator. "{rank}" in its name becomes the process's rank.
        log_steps: Ends the log after so many updates of the optimizer or, without one, backward
            passes. Default: none.
        max_slowdown: A step that recomputation makes slower than this counts as not meeting the
            limit. Default: 3.
        min_bytes: Smaller results stay plain tensors. Default: 4096, or 64 in a step whose small
            results take much of the room.
        profile: The device whose speed and memory the meta device stands for. Default: "a100-80gb".
        replay_nondeterministic: Also evict the results of kernels that may give other bits when
            they run again. Default: False.
        offload: Also evict by moving tensors: to "host" from an accelerator, or to a folder that
            exists. `torch_dtr.offload` extends that to weights and optimizer state. Default: none.
        offload_limit: The most bytes to keep there. "auto" is 90% of the disk's free space, or 75%
            of the host's available memory.
        offload_model: Default: False. True is as if `torch_dtr.offload` had been called on every
            module and optimizer that is made, loaded, moved or run in the budget. So a model may be
            larger than its device. It needs `offload`.
        tiles: Default: True, which runs an operator a few rows at a time where it would not fit
            whole. False runs every operator whole.
        exact: Default: True. False lets matrix products and sums across rows run by tiles too,
            where a step has no room, so that the logits are never whole. They may then round
            otherwise than in plain PyTorch. A run still repeats its own bits.
    """

    def __init__(
        self,
        limit: Limit,
        *,
        device: Device = None,
        policy: str | None = None,
        strict: bool | None = None,
        log: LogPath | None = None,
        max_slowdown: float | None = None,
        min_bytes: int | None = None,
        profile: str | None = None,
        replay_nondeterministic: bool | None = None,
        log_steps: int | None = None,
        offload: LogPath | None = None,
        offload_limit: Limit = "auto",
        tiles: bool | None = None,
        offload_model: bool | None = None,
        exact: bool | None = None,
    ) -> None:
        self._limit = limit
        self._options: dict[str, Any] = {
            "device": device,
            "policy": policy,
            "strict": strict,
            "log": log,
            "max_slowdown": max_slowdown,
            "min_bytes": min_bytes,
            "profile": profile,
            "replay_nondeterministic": replay_nondeterministic,
            "log_steps": log_steps,
            "offload": offload,
            "offload_limit": offload_limit,
            "tiles": tiles,
            "offload_model": offload_model,
            "exact": exact,
        }
        self._arguments()  # Mistakes show where they are made.
        self._open = OpenBlocks[tuple[_C.Budget, contextlib.ExitStack]]()
        self._last: Run | None = None

    @property
    def stats(self) -> Stats:
        """The figures of its latest use."""
        return Stats() if self._last is None else self._last.stats

    def explain(self) -> Explanation:
        """That of its latest use."""
        if self._last is None:
            raise RuntimeError("this budget has not been used yet, so there is nothing to explain")
        return self._last.explain()

    def _arguments(self) -> tuple[str | None, _C.Options]:
        # Anew for each use, as a decorator is made before the rank is known.
        return to_options(self._limit, **self._options)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": OpenBlocks(), "_last": None}

    def __call__(self, function: _Function) -> _Function:
        refuse_lazy(function, "budget(...)")
        return super().__call__(function)

    def __enter__(self) -> Run:
        arguments = self._arguments()
        _prepare(*arguments)
        native = _C.Budget(*arguments)
        self._open.push((native, _accompany(native, self._limit)))
        self._last = run = Run(native)
        return run

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        native, companions = self._open.pop()
        if is_failure(error):
            _C.note_failure(native.device())
        _end(companions)


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, GeneratorExit)


class paused(contextlib.ContextDecorator):  # noqa: N801  (reads like torch.no_grad)
    """A block whose results are plain tensors, with no history. A context manager and a decorator.

    Their memory still counts, and older tensors are still evicted to make room for it. It concerns
    the thread that enters it, and does nothing outside a budget.
    """

    def __init__(self) -> None:
        self._open = OpenBlocks[_C.Paused]()

    def __reduce__(self) -> tuple[type["paused"], tuple[()]]:
        return paused, ()

    def __call__(self, function: _Function) -> _Function:
        refuse_lazy(function, "paused()")
        return super().__call__(function)

    def __enter__(self) -> None:
        self._open.push(_C.Paused())

    def __exit__(self, *_: object) -> None:
        self._open.pop().close()


_unscoped: list[contextlib.ExitStack] = []


def set_memory_budget(limit: Limit, **options: Any) -> Run:
    """Like `budget`, without a block: it holds until the next call, or `unset_memory_budget`."""
    arguments = budget(limit, **options)._arguments()
    _C.check_may_set_budget()
    _prepare(*arguments)
    try:
        native = _C.set_memory_budget(*arguments)  # It ends the last one.
    finally:
        _end(_unscoped.pop() if _unscoped else contextlib.ExitStack())
    _unscoped.append(_accompany(native, limit))
    return Run(native)


def unset_memory_budget() -> None:
    """Ends the budget that `set_memory_budget` began, if there is one."""
    try:
        _C.unset_memory_budget()
    finally:
        _end(_unscoped.pop() if _unscoped else contextlib.ExitStack())


def memory_allocated(device: Device = None) -> int:
    """The live tensor bytes on the device: the quantity that limits and peaks speak of."""
    return _C.memory_allocated(to_device(device))


def new_log(path: LogPath) -> None:
    """Ends the current log and starts another. Outside a budget, names the next budget's log."""
    _C.new_log(to_log_path(path))


def annotate_log(text: str) -> None:
    """Marks this place in the log, if one is being written."""
    _C.annotate_log(text.encode(errors="replace").decode())
