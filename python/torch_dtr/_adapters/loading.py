"""torch.load and copy.deepcopy under offload_model, for dictionaries larger than the device.

Both hold on to every storage until they end, so none could leave. So torch.load first maps its
file, which takes no memory, and each storage is then copied to its device and offloaded in turn.
"""

import contextlib
import functools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import serialization
from torch.multiprocessing.reductions import StorageWeakRef

from .._native import _C
from .._offload.tensors import with_parts
from .._patching import patch

# This drops a checkpoint once it has resumed from it, and shows it to nobody. So its large tensors
# may stay mapped. Anyone else might keep one, which would change if the file were saved again.
_TRAINER = "transformers.trainer"
_LEAST_MAPPED_BYTES = 64 * 1024
_DIGEST = ".data/serialization_id"  # The record of an archive that sums up all the others.

# While a file is being mapped, `targets` has each storage's device. `collector` is MappedStorages'.
_mapping = threading.local()


class MappedStorages:
    """For a caller that can tell when it has resumed, until which large tensors may stay mapped."""

    def __init__(self) -> None:
        self.storages: list[StorageWeakRef] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        _mapping.collector = self
        try:
            yield
        finally:
            del _mapping.collector

    def copy_the_living(self) -> None:
        """What the program has kept must not change when the file is saved again."""
        for weak in self.storages:
            if (storage := torch.UntypedStorage._new_with_weak_ptr(weak.cdata)) is not None:
                _C.copy_out_of_file(storage)


@functools.cache
def install() -> None:
    without_it = "torch.load needs room for all that it loads"
    patch(
        serialization,
        "",
        without_it,
        _load=_loading_tensor_by_tensor,
        _get_restore_location=_leaving_in_the_file,
    )
    without_it = "A deep copy of offloaded tensors needs room for them all"
    patch(torch, "Tensor", without_it, __deepcopy__=_copying_by_operator)


def _leaving_in_the_file(find_restorer: Callable[..., Any]) -> Callable[..., Any]:
    def find_deferring_restorer(map_location: Any) -> Any:
        restore, targets = find_restorer(map_location), getattr(_mapping, "targets", None)

        def note_target(storage: Any, location: str) -> Any:
            if isinstance(storage, torch.UntypedStorage) and storage.nbytes() > 0:
                device = _find_target(restore, location)
                if device is not None:
                    targets[storage._cdata] = device, StorageWeakRef(storage)  # type: ignore[index]
                    return storage
            return restore(storage, location)

        return restore if targets is None else note_target

    return find_deferring_restorer


def _find_target(restore: Callable[..., Any], location: str) -> torch.device | None:
    """None if `map_location` does more than name a device with memory, as by sharing or pinning."""
    sample = torch.UntypedStorage(1)
    restored = restore(sample, location)
    if restored.device.type == "cpu" and (restored is not sample or sample.is_shared()):
        return None
    return None if restored.device.type == "meta" else restored.device


def _loading_tensor_by_tensor(load: Callable[..., Any]) -> Callable[..., Any]:
    """Programs hold torch.load under names of their own, so this wraps what that calls."""

    def load_and_offload(*args: Any, **kwargs: Any) -> Any:
        if not _C.offloads_models() or hasattr(_mapping, "targets"):
            return load(*args, **kwargs)
        outer = sys._getframe(1)
        path = _find_path(outer.f_locals.get("opened_file"), archive=args[0])
        if path is None:
            return load(*args, **kwargs)
        mapping = kwargs.get("overall_storage")
        caller = outer.f_back.f_globals.get("__name__", "") if outer.f_back else ""
        collector = getattr(_mapping, "collector", None)
        may_stay_mapped = mapping is not None or caller == _TRAINER or collector is not None
        if mapping is None:
            mapping = torch.UntypedStorage.from_file(path, False, os.path.getsize(path))
        targets = _mapping.targets = {}
        try:
            loaded = load(*args, **kwargs | {"overall_storage": mapping})
        finally:
            del _mapping.targets
        if _move_to_targets(loaded, targets, may_stay_mapped):
            if collector is not None:
                collector.storages += [storage for _, storage in targets.values()]
            return loaded
        del loaded
        return load(*args, **kwargs)

    return load_and_offload


def _find_path(file: Any, archive: Any) -> str | None:
    """None unless the archive is a whole file on a disk, as it is. A compressed one is not."""
    path = getattr(file, "name", None)
    if not isinstance(path, str) or not os.path.isfile(path) or not archive.has_record(_DIGEST):
        return None
    digest = archive.get_record(_DIGEST)
    with open(path, "rb") as raw:
        raw.seek(archive.get_record_offset(_DIGEST))
        return path if raw.read(len(digest)) == digest else None


def _move_to_targets(
    loaded: object, targets: dict[int, tuple[torch.device, StorageWeakRef]], may_stay_mapped: bool
) -> bool:
    """False if a storage lies where it cannot be found, as in a pickled object."""
    groups: defaultdict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in with_parts(_leaves_of(loaded, set())):
        if not tensor.is_conj() and not tensor.is_neg():
            groups[_C.storage_number(tensor)][id(tensor)] = tensor
    if not targets.keys() <= groups.keys():
        return False
    for number, (device, mapped) in targets.items():
        tensors = list(groups[number].values())
        is_large = _C.storage_bytes(tensors[0]) >= _LEAST_MAPPED_BYTES
        if not (may_stay_mapped and is_large and device.type == "cpu"):
            _move_together(tensors, device)
            _C.keep_offloading(tensors)
            if not mapped.expired():
                return False
    return True


def _leaves_of(value: object, seen: set[int]) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves_of(item, seen)


def _move_together(tensors: list[torch.Tensor], device: torch.device) -> None:
    copy = _all_bytes_of(tensors[0]).to(device, copy=True)
    for tensor in tensors:
        tensor.data = _lay_out_like(tensor, copy)


def _all_bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    elements = _C.storage_bytes(tensor) // tensor.itemsize
    return _C.reinterpret(tensor, [elements], [1], -int(tensor.storage_offset())).view(torch.uint8)


def _lay_out_like(tensor: torch.Tensor, all_bytes: torch.Tensor) -> torch.Tensor:
    typed = all_bytes.view(tensor.dtype)
    return _C.reinterpret(typed, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _copying_by_operator(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
    def deepcopy_and_offload(self: torch.Tensor, memo: dict[Any, Any]) -> Any:
        is_bare = type(self) is torch.Tensor and not self.requires_grad and not vars(self)
        is_bare = is_bare and not self.is_conj() and not self.is_neg()
        if not (is_bare and _C.offloads_models() and _C.is_offloadable(self)):
            return deepcopy(self, memo)
        key = __name__, _C.storage_number(self)
        if key not in memo:
            memo[key] = _all_bytes_of(self).clone()
        copy = _lay_out_like(self, memo[key])
        _C.keep_offloading([copy])
        return copy

    return deepcopy_and_offload
