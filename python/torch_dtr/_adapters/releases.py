"""The releases whose kernels were read for src/operators/quirks.cpp.

In another release an operator of the same name may race, or write an input without saying so.
"""

import functools
import importlib.metadata
import re
import sys
from typing import NamedTuple

from .._native import _C
from .._patching import after_import
from .._untraced import untraced


class _Library(NamedTuple):
    module: str
    distribution: str
    namespaces: tuple[str, ...]
    first: tuple[int, ...]
    last: tuple[int, ...]  # Releases that begin with these numbers count as checked too.


_LIBRARIES = (
    _Library("bitsandbytes", "bitsandbytes", ("bitsandbytes",), (0, 46), (0, 51)),
    _Library("torchao", "torchao", ("torchao",), (0, 18), (0, 18)),
    _Library("torchvision", "torchvision", ("torchvision",), (0, 26), (0, 29)),
    _Library("flash_attn", "flash-attn", ("flash_attn",), (2, 7), (2, 8)),
    _Library("flash_attn_3", "flash-attn-3", ("flash_attn_3",), (3, 0), (3, 0)),
    _Library("xformers", "xformers", ("xformers*", "mslk_flash*"), (0, 0, 29), (0, 0, 36)),
)
#: The folders of torch/_native/ops, whose Python kernels replace built-in ones on a GPU.
CHECKED_OVERRIDES = frozenset(
    {"bmm_outer_product", "foreach_mm", "linear_cross_entropy", "norm", "polar"}
    | {"quantize_tensor", "reductions", "scatter_add", "topk"}
)

_distrusted: list[str] | None = None


def install() -> None:
    for library in _LIBRARIES:
        after_import(library.module, lambda _: distrust_unchecked_kernels())


@untraced
def distrust_unchecked_kernels() -> None:
    global _distrusted  # noqa: PLW0603
    patterns = _find_unchecked_overrides()
    for library in _LIBRARIES:
        version = getattr(sys.modules.get(library.module), "__version__", None)
        if library.module in sys.modules and not _is_checked(library, version):
            patterns += [f"{namespace}::*" for namespace in library.namespaces]
    if patterns != _distrusted:
        _distrusted = patterns
        _C.set_unchecked_operators(patterns)


@functools.cache
def _is_checked(library: _Library, version: str | None) -> bool:
    if version is None:
        found = importlib.metadata.distributions(name=library.distribution)
        version = next((distribution.version for distribution in found), "unknown")
    numbers = tuple(map(int, re.findall(r"\d+", str(version))[: len(library.last)]))
    return library.first <= numbers <= library.last


def _find_unchecked_overrides() -> list[str]:
    registry = getattr(sys.modules.get("torch._native.registry"), "_graphs", {})
    checked = tuple(f"torch._native.ops.{folder}." for folder in CHECKED_OVERRIDES)
    return [
        f"{namespace}::{name.partition('.')[0]}"
        for (namespace, name, _), overrides in registry.items()
        for override in overrides
        if not f"{_module_of(override.impl_fn)}.".startswith(checked)
    ]


def _module_of(function: object) -> str:
    return getattr(getattr(function, "func", function), "__module__", "")
