"""Runs code right after a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .fallback import postpone_warning

Hook = Callable[[ModuleType], None]


def after_import(name: str, hook: Hook) -> None:
    if name in sys.modules:
        _run(hook, sys.modules[name])
        return
    _finder.hooks[name] = hook
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _run(hook: Hook, module: ModuleType) -> None:
    """A hook that does not fit this version of the module must not break its import."""
    try:
        hook(module)
    except Exception as error:
        postpone_warning(
            f"the kernels of {module.__name__}", f"this version is not understood ({error!r})"
        )


class _Loader:
    """Stands in for a module's own loader until that has run."""

    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _run(self._hook, module)


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}
        self._seeking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or name in self._seeking or target is not None:
            return None
        self._seeking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._seeking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.hooks[name])
        return spec


_finder = _Finder()
