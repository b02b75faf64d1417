"""Who opens a `with` block. Blocks nest only within one thread, or one asyncio task."""

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Native = TypeVar("_Native")


def current_task() -> int:
    """A number for the running asyncio task, or 0."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or asyncio._get_running_loop() is None:
        return 0
    task = asyncio.current_task()
    return 0 if task is None else id(task)


class OpenBlocks(Generic[_Native]):
    """The uses of one context manager. As a decorator it may recurse, and run on many threads."""

    def __init__(self) -> None:
        self._blocks: list[tuple[tuple[int, int], _Native]] = []

    def push(self, native: _Native) -> None:
        self._blocks.append(((threading.get_ident(), current_task()), native))

    def pop(self) -> _Native:
        opener = threading.get_ident(), current_task()
        own = [block for block in self._blocks if block[0] == opener]
        block = (own or self._blocks)[-1]  # A generator may be finished by another thread.
        self._blocks.remove(block)
        return block[1]


def refuse_lazy(function: Callable[..., Any], name: str) -> None:
    """For a decorator, whose block ends when the call returns."""
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_lazy(function) for is_lazy in kinds):
        raise TypeError(
            "a generator or coroutine runs after its call has returned, and so would miss the "
            f"block; use `with torch_dtr.{name}` inside it"
        )
