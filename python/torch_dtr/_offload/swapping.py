"""Keeps torch.utils.swap_tensors working, which refuses tensors that C++ refers to weakly."""

import functools

import torch

from .._native import _C


@functools.cache
def install() -> None:
    swap = torch._C._swap_tensor_impl

    @functools.wraps(swap)
    def swap_and_stay_allowed(first: torch.Tensor, second: torch.Tensor) -> None:
        allowed = [tensor for tensor in (first, second) if _C.disallow_offloading(tensor)]
        try:
            swap(first, second)
        finally:
            _C.offload(allowed)

    torch._C._swap_tensor_impl = swap_and_stay_allowed  # type: ignore[assignment]
