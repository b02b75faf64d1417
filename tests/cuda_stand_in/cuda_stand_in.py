"""Reads and steers the stand-in for the CUDA libraries, in a process that `run` started."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

if not os.environ.get("DTR_CUDA_STAND_IN"):
    raise ImportError("the CUDA stand-in is not loaded: start Python with tests/cuda_stand_in/run")

_library = ctypes.CDLL("libcuda.so.1")
_library.stand_in_count.restype = ctypes.c_int64
_library.stand_in_set.restype = ctypes.c_bool
_library.stand_in_take_trace.restype = ctypes.c_char_p


def count(name: str) -> int:
    """A figure of the machine's. Those that are not sizes only ever grow.

    launches          kernels, copies and fills, outside capture
    synchronizations  the host's waits for the device, each cudaFree among them
    busy_nanos        the modelled time of all launches
    now_nanos         the modelled clock: the host's real time, plus skipped_nanos
    skipped_nanos     what launches and waits would have cost the host
    mallocs, frees    cudaMalloc and cudaFree, or pages of expandable segments
    failed_mallocs    requests that the card had no room for
    used_bytes        what this process holds on the card, with 520 MiB for its context
    card_bytes        the card's size

    These count calls: event_records, event_queries, stream_waits, capture_queries, pool_queries,
    device_gets and device_sets.
    """
    value = _library.stand_in_count(name.encode())
    if value < 0:
        raise KeyError(f"the CUDA stand-in has no count {name!r}")
    return value


def set_card(size_bytes: int) -> None:
    """Sets the card's size.

    PyTorch keeps the size that it saw when it first used the device, for its memory fraction and
    the addresses of expandable segments. To change those too, call this before.
    """
    _set("card_bytes", size_bytes)


def set_other_processes(size_bytes: int) -> None:
    """Sets how much of the card other processes hold."""
    _set("other_processes_bytes", size_bytes)


def set_threads_disagree(disagree: bool) -> None:
    """Makes a convolution's engine 1 the faster one on every thread but the main one.

    `cudnn.benchmark` then chooses by the thread, as noise in its timings can on a real card.
    """
    _set("threads_disagree", disagree)


def set_convolution_workspaces(needed: bool) -> None:
    """Sets whether engine 0 needs a workspace for NCHW tensors, as it does at first."""
    _set("convolution_workspaces", needed)


def set_batch_norm_reserve(size_bytes: int) -> None:
    """Sets the size of what cuDNN's batch norm keeps for its backward pass. At first it is 0."""
    _set("batch_norm_reserve_bytes", size_bytes)


def set_flags_read_as(value: bool) -> None:
    """Sets what a single byte reads as on the host. At first it is True; all else reads as 0."""
    _set("flags_read_as", value)


@contextlib.contextmanager
def trace() -> Iterator[list[str]]:
    """Yields a list, which on exit gets a line for each launch of any thread. Does not nest.

    A line is a name and its details, such as
    `cudnn convolution engine=0 forward=1 bytes=4096 null_pointers=0 stream=0`.
    """
    lines: list[str] = []
    _set("tracing", True)
    try:
        yield lines
    finally:
        _set("tracing", False)
        lines += _library.stand_in_take_trace().decode().splitlines()


def _set(name: str, value: int) -> None:
    if value < 0:
        raise ValueError(f"{name} cannot be {value}")
    if not _library.stand_in_set(name.encode(), ctypes.c_int64(value)):
        raise KeyError(f"the CUDA stand-in has no setting {name!r}")
