"""Wraps the two methods of torch's that endanger a replay's inputs and tell nobody."""

import functools
from typing import Any

import torch

from ._native import _C


def install() -> None:
    resize, export = torch.UntypedStorage.resize_, torch.Tensor.__dlpack__

    # FSDP frees weights this way while results computed from them may be evicted.
    @functools.wraps(resize)
    def resize_announced(self: torch.UntypedStorage, size: int) -> Any:
        _C.before_resize(self)
        return resize(self, size)

    # Another library can then write the tensor's memory.
    @functools.wraps(export)
    def export_announced(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        capsule = export(self, *args, **kwargs)
        _C.note_lent(self)
        return capsule

    torch.UntypedStorage.resize_ = resize_announced  # type: ignore[assignment, method-assign]
    torch.Tensor.__dlpack__ = export_announced  # type: ignore[assignment, method-assign]
