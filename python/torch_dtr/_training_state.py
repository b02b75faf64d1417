"""Puts back what training changes, for `largest`.

A step is any function, so we cannot know which objects it uses. We save every module, optimizer,
scheduler, gradient scaler, trained tensor and generator in the process. Their tensors' values go to
a file, as neither the device nor the host may have room for them.
"""

import contextlib
import copy
import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._native import _C

_COUNTERS = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
_OWNERS = nn.Module, torch.optim.Optimizer, *_COUNTERS


class TrainingState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._undo = contextlib.ExitStack()
        self._seen: set[int] = set()
        self._files = 0
        objects = _list_all_objects()
        self._save_generators(objects)
        trained = (t for t in _of_kind(objects, torch.Tensor) if t.requires_grad and t.is_leaf)
        self._save([*_of_kind(objects, _OWNERS), *trained])
        self._counters = [
            (vars(one), _copy_containers(vars(one))) for one in _of_kind(objects, _COUNTERS)
        ]
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        self._sharded = list(_of_kind(objects, sharded))

    def prepare_for_a_step(self) -> None:
        """A schedule may have an end, and a refused step leaves a scaler and FSDP2 halfway."""
        for attributes, saved in self._counters:
            _refill(attributes, _copy_containers(saved))
        for module in self._sharded:
            if hasattr(module, "reset_iter_state") and module._get_fsdp_state()._is_root:
                module.reset_iter_state()
            module.reshard()

    def restore(self) -> None:
        self.prepare_for_a_step()
        with torch.no_grad():
            self._undo.close()

    def _save(self, roots: Iterable[Any]) -> None:
        tensors: list[torch.Tensor] = []
        for root in roots:
            if _awaits_initialization(root):
                self._save_once_initialized(root)
            # DistributedDataParallel's own attributes must stay in step with its C++ part.
            elif not type(root).__module__.startswith("torch.nn.parallel"):
                self._visit(root if isinstance(root, torch.Tensor) else vars(root), tensors)
        gradients = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._save_gradients(gradients)
        self._save_values([part for tensor in tensors for part in _parts_of(tensor)])

    def _save_once_initialized(self, module: Any) -> None:
        def save(*_: Any) -> None:
            hook.remove()
            self._save([module])

        hook = module.register_forward_pre_hook(save)
        self._undo.callback(hook.remove)

    def _visit(self, value: Any, tensors: list[torch.Tensor]) -> None:
        """Goes through containers, and not into other objects."""
        kind = type(value)
        if (
            not issubclass(kind, torch.Tensor | dict | list | set | tuple)
            or id(value) in self._seen
        ):
            return
        if issubclass(kind, torch.Tensor) and nn.parameter.is_lazy(value):
            return
        self._seen.add(id(value))
        if issubclass(kind, torch.Tensor):
            if not value.is_meta and value.is_leaf:
                tensors.append(value)
                self._visit_attributes(value, tensors)
            return
        items = dict(value.items()) if issubclass(kind, dict) else list(value)
        if not issubclass(kind, tuple):
            self._undo.callback(_refill, value, items)
        for item in items.values() if isinstance(items, dict) else items:
            self._visit(item, tensors)

    def _visit_attributes(self, owner: Any, tensors: list[torch.Tensor]) -> None:
        """A quantized weight has objects that describe its bytes, and must change with them."""
        self._visit(vars(owner), tensors)
        for value in list(vars(owner).values()):
            is_own_data = (
                hasattr(value, "__dict__")
                and not callable(value)
                and not isinstance(value, torch.Tensor | ModuleType)
            )
            if (
                is_own_data
                and not type(value).__module__.startswith("torch.")
                and id(vars(value)) not in self._seen
            ):
                self._visit_attributes(value, tensors)

    def _save_gradients(self, weights: list[torch.Tensor]) -> None:
        """A step frees the old gradients, and holding on to them would make it seem larger."""
        dense = [w for w in weights if type(w.grad) is torch.Tensor and _C.storage_number(w.grad)]
        read = self._write([weight.grad for weight in dense])  # type: ignore[misc]
        old = [weakref.ref(weight.grad) for weight in dense]
        # A view's memory stays anyway, and a new gradient would no longer share it.
        self._undo.callback(list.clear, [w.grad for w in dense if w.grad._is_view()])  # type: ignore[union-attr]

        def restore_dense() -> None:
            for weight, alive, saved in zip(dense, old, read(), strict=True):
                gradient = alive()
                weight.grad = None
                if gradient is None:
                    weight.grad = saved.to(weight.device, copy=True)
                else:
                    weight.grad = gradient.copy_(saved)

        self._undo.callback(restore_dense)
        for weight in set(weights).difference(dense):
            self._undo.callback(setattr, weight, "grad", copy.deepcopy(weight.grad))

    def _save_values(self, tensors: list[torch.Tensor]) -> None:
        dense = [
            t for t in tensors if _C.storage_number(t) and (_C.storage_bytes(t) or not t.numel())
        ]
        read = self._write(dense)

        def restore_dense() -> None:
            for tensor, saved in zip(dense, read(), strict=True):
                _put_back(tensor, saved)

        self._undo.callback(restore_dense)
        for tensor in tensors:
            if tensor.layout != torch.strided and not tensor.is_mkldnn:
                self._undo.callback(tensor.copy_, tensor.detach().clone())

    def _write(self, tensors: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Returns a function that maps them again. torch.save takes one type for each storage."""
        types = [tensor.dtype for tensor in tensors]
        paths = {}
        for dtype in set(types):
            self._files += 1
            paths[dtype] = self._folder / f"{self._files}.pt"
            with torch._C.DisableTorchFunctionSubclass():
                torch.save([t.detach() for t in tensors if t.dtype == dtype], paths[dtype])

        def read() -> list[torch.Tensor]:
            saved = {t: iter(torch.load(path, "cpu", mmap=True)) for t, path in paths.items()}
            return [next(saved[dtype]) for dtype in types]

        return read

    def _save_generators(self, objects: list[Any]) -> None:
        # The collector does not list torch's generators, nor a dict that holds nothing else.
        held = gc.get_referents(*objects)
        held += gc.get_referents(*(d for d in _of_kind(held, dict) if not gc.is_tracked(d)))
        for generator in {torch.default_generator, *_of_kind(held, torch.Generator)}:
            self._undo.callback(generator.set_state, generator.get_state())
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
            backend = torch.get_device_module(accelerator)
            for index in range(backend.device_count()):
                self._undo.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        for own in _of_kind(objects, random.Random):
            if not isinstance(own, random.SystemRandom):
                self._undo.callback(own.setstate, own.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            for bits in _of_kind(objects, numpy_random.BitGenerator):
                self._undo.callback(setattr, bits, "state", bits.state)
            for legacy in _of_kind(objects, numpy_random.RandomState):
                self._undo.callback(legacy.set_state, legacy.get_state(legacy=False))


def _list_all_objects() -> list[Any]:
    """The collector does not list what gc.freeze() has hidden from it."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    return objects


def _of_kind(objects: list[Any], kind: Any) -> Iterator[Any]:
    """isinstance would wake lazy proxies, by asking for their __class__."""
    kinds = {own for own in set(map(type, objects)) if issubclass(own, kind)}
    return compress(objects, map(kinds.__contains__, map(type, objects)))  # Millions, so in C.


def _awaits_initialization(owner: Any) -> bool:
    return hasattr(type(owner), "has_uninitialized_params") and owner.has_uninitialized_params()


def _parts_of(tensor: Any) -> Iterator[torch.Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), torch.Tensor):
            yield from _parts_of(part)


def _refill(container: Any, items: Any) -> None:
    is_dict = isinstance(items, dict)
    now = [*container, *container.values()] if is_dict else list(container)
    then = [*items, *items.values()] if is_dict else items
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(items)


def _put_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    """Leaves an unchanged tensor alone, as a graph may have saved it."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(tensor.is_inference()):
        if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
            tensor.data = saved.to(tensor.device, copy=True)
            return
        if not torch.equal(_bytes_of(tensor.detach().cpu()), _bytes_of(saved)):
            tensor.detach().copy_(saved)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    resolved = tensor.resolve_conj().resolve_neg()
    return resolved.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _copy_containers(item) for key, item in value.items()})
        return copied
    return list(map(_copy_containers, value)) if type(value) is list else value
