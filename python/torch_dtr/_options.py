"""Turns a budget's Python arguments into the library's."""

import numbers
import os
from typing import TypeAlias

import torch

from ._native import _C

Limit: TypeAlias = int | float | str | None
Device: TypeAlias = torch.device | str | int | None
LogPath: TypeAlias = str | os.PathLike[str]


def to_device(device: Device) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None


def to_log_path(path: LogPath) -> str:
    """Fills in `{rank}`, so that the processes of one job write a log each."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = str(torch.distributed.get_rank())
    else:
        rank = os.environ.get("RANK", "0")
    return os.fspath(path).replace("{rank}", rank)


def to_destination(offload: object) -> str:
    """A path object names a folder, even one that is called "host"."""
    if isinstance(offload, os.PathLike):
        return os.path.join(os.curdir, offload)
    if not isinstance(offload, str):
        raise TypeError(f"offload cannot be {offload!r}; give 'host' or a folder")
    return offload


def to_limit(limit: Limit) -> str | None:
    """The library reads limits as text, and its error lists the accepted forms."""
    if limit is None or isinstance(limit, str):
        return limit
    # A small float was meant as a share or as gigabytes, and is better refused than taken as bytes.
    lacks_unit = isinstance(limit, float) and 0 < limit < 1024
    if isinstance(limit, numbers.Real) and not lacks_unit:
        return str(limit)
    return f"{type(limit).__name__} {limit!r}"


def to_options(
    limit: Limit,
    device: Device,
    log: LogPath | None,
    offload: LogPath | None = None,
    offload_limit: Limit = None,
    **others: str | float | None,
) -> tuple[str | None, _C.Options]:
    options = _C.Options()
    options.device = to_device(device)
    options.log = None if log is None else to_log_path(log)
    options.offload = None if offload is None else to_destination(offload)
    try:
        options.set_offload_limit("auto" if offload_limit is None else to_limit(offload_limit))
    except ValueError:
        raise ValueError(
            f"offload_limit cannot be {offload_limit!r}; give a size such as '64GiB', or 'auto'"
        ) from None
    for name, value in others.items():
        if name == "policy" and value is not None:
            value = str(value)  # noqa: PLW2901  (the library's error lists the policies)
        try:
            setattr(options, name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}; see help(torch_dtr.budget)") from None
    text = to_limit(limit)
    _C.validate(text, options)
    return text, options
