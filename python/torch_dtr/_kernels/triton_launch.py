"""Runs each Triton kernel that a library or the user launches as one replayable operator."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from .._native import _C
from .fallback import NotUnderstoodError, warn_once
from .triton_constants import UNKNOWN
from .triton_source import find_definition, read_triton_kernel
from .untraced import untraced

_TENSOR = object()
_SCALARS = (int, float, bool)


def hook_compiled_kernels(module: ModuleType) -> None:
    _hook_launches(module.JITFunction, is_interpreted=False)


def hook_interpreted_kernels(module: ModuleType) -> None:
    _hook_launches(module.InterpretedFunction, is_interpreted=True)


def hook_autotuner(module: ModuleType) -> None:
    """Of the tuner's many launches only the last, with the chosen settings, is to be recorded."""
    bench = module.Autotuner._bench

    @functools.wraps(bench)
    @untraced
    def bench_paused(*args: Any, **kwargs: Any) -> Any:
        pause = _C.Paused()
        try:
            return bench(*args, **kwargs)
        finally:
            pause.close()

    module.Autotuner._bench = bench_paused


def _hook_launches(kind: Any, is_interpreted: bool) -> None:
    run = kind.run
    if not {"grid", "warmup"} <= inspect.signature(run).parameters.keys():
        raise NotUnderstoodError(f"{kind.__name__}.run has other parameters")

    @functools.wraps(run)
    @untraced
    def run_replayably(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup and _C.is_intercepting() and (variant := _find_variant(kernel, args, kwargs)):
            launch = _Launch(functools.partial(run, kernel), grid, list(kwargs), is_interpreted)
            variant.operator.launch(launch, (*args, *kwargs.values()), variant.written)
            return launch.result
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    kind.run = run_replayably


class _Launch:
    """All of a launch but its arguments' values."""

    def __init__(
        self, run: Callable[..., Any], grid: Any, keywords: list[str], is_interpreted: bool
    ) -> None:
        self._run, self._grid, self._keywords = run, grid, keywords
        self._is_interpreted = is_interpreted
        self._context = contextvars.copy_context()  # Triton keeps its allocator there.
        self.result: Any = None

    @untraced
    def __call__(self, *values: Any) -> None:
        if self._is_interpreted:  # The interpreter leaves its arguments in reference cycles.
            values = tuple(_C.borrow(v) if _is_dense(v) else v for v in values)
        count = len(values) - len(self._keywords)
        self.result = self._context.copy().run(
            self._run,
            *values[:count],
            grid=self._fix_grid,
            warmup=False,
            **dict(zip(self._keywords, values[count:], strict=True)),
        )

    def _fix_grid(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        """A function for the grid may hold tensors, and give another answer later."""
        self._grid = tuple(map(int, self._grid(arguments) if callable(self._grid) else self._grid))
        return self._grid


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _C.storage_number(value) != 0


@dataclass(frozen=True)
class _Variant:
    """A kernel with some choice of compile-time arguments."""

    operator: _C.ForeignKernel
    written: list[int]  # Positions among the arguments.


class _Variants:
    """Those of one kernel, on which it is kept."""

    def __init__(self, kernel: Any) -> None:
        self._parameters: list[str] = kernel.arg_names
        annotations = kernel.fn.__annotations__
        self._constexprs = {name for name, kind in annotations.items() if "constexpr" in str(kind)}
        self._found: dict[tuple[Any, ...], _Variant | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the kernel finds its variants anew.

    def find(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Variant | None:
        names = (*self._parameters[: len(args)], *kwargs)
        forms = tuple(map(self._form_of, names, (*args, *kwargs.values())))
        key = names, forms, getattr(kernel, "src", None)
        if key not in self._found:
            self._found[key] = None  # If reading fails, it is not tried again.
            self._found[key] = self._read(kernel, names, forms)
        return self._found[key]

    def _form_of(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _TENSOR
        if value is None or name in self._constexprs:
            return value
        if not isinstance(value, _SCALARS) and _hides_tensor(value):
            raise NotUnderstoodError(f"its argument {name} is a {type(value).__name__} of tensors")
        return value if callable(value) else UNKNOWN

    def _read(self, kernel: Any, names: tuple[str, ...], forms: tuple[Any, ...]) -> _Variant:
        definition = find_definition(kernel)
        if definition is None:
            raise NotUnderstoodError("it has no source")
        given = dict(zip(names, forms, strict=True))
        pointers = [name for name in names if given[name] is _TENSOR]
        access = read_triton_kernel(definition, pointers, given)
        operator = _C.ForeignKernel(
            f"triton::{kernel.fn.__name__}",
            hash((kernel.fn.__code__, *map(repr, forms))),
            is_reproducible=access.is_reproducible,
        )
        return _Variant(operator, [i for i, name in enumerate(names) if name in access.written])


def _hides_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_hides_tensor, value))
    return hasattr(value, "data_ptr") or hasattr(getattr(value, "base", None), "data_ptr")


def _find_variant(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Variant | None:
    try:
        if getattr(kernel, "pre_run_hooks", None):
            raise NotUnderstoodError("it has a pre-run hook")
        variants = vars(kernel).get("_torch_dtr_variants")
        if variants is None:
            variants = kernel._torch_dtr_variants = _Variants(kernel)
        return variants.find(kernel, args, kwargs)
    except Exception as error:
        warn_once(f"the Triton kernel {getattr(kernel, '__name__', kernel)}", error)
        return None
