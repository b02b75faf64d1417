"""Runs the forward pass of an autograd.Function as one replayable operator.

Its results are the new tensors among its outputs and among all that it leaves in `ctx`. They
become evictable, and the outputs and the real `ctx` are then put together from them.
"""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

from .._native import _C
from .fallback import warn_once
from .untraced import untraced

# Values that cannot change before a replay, and that hold no tensor's address.
_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, type),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


def allow_function(function: type[torch.autograd.Function]) -> None:
    forward = function.forward
    if hasattr(forward, "_torch_dtr_replayable"):
        return
    if forward is torch.autograd.Function.forward:
        raise TypeError(f"{function.__name__} has no forward; pass the subclass that defines one")
    replayable = _ReplayableFunction(function)

    @functools.wraps(forward)
    def forward_replayably(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _C.is_intercepting():
            return forward(*args, **kwargs)
        return replayable.run(args, kwargs)

    forward_replayably._torch_dtr_replayable = True  # type: ignore[attr-defined]
    function.forward = staticmethod(forward_replayably)  # type: ignore[method-assign]


def _is_constant(value: Any) -> bool:
    is_number = type(value).__module__ == "numpy" and not hasattr(value, "__len__")
    is_closed = inspect.isfunction(value) and not value.__closure__
    return isinstance(value, _CONSTANTS) or is_number or is_closed or inspect.isbuiltin(value)


class _ReplayableFunction:
    def __init__(self, function: type[torch.autograd.Function]) -> None:
        self.name = function.__name__
        self.forward = function.forward
        self.takes_context = function.setup_context is torch.autograd.Function.setup_context
        self.works_in_place = any(
            "mark_dirty" in getattr(getattr(inspect.unwrap(m), "__code__", None), "co_names", ())
            for m in (function.forward, function.setup_context)
        )
        self._operator = _C.ForeignKernel(
            f"function::{self.name}", id(function), returns_tensors=True, may_draw=True
        )

    @untraced
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, arguments = (args[0], args[1:]) if self.takes_context else (None, args)
        leaves, structure = pytree.tree_flatten((arguments, kwargs))
        if not self._can_repeat(leaves):
            return self.forward(*args, **kwargs)
        # Autograd forbids writing a leaf that requires a gradient, such as a weight.
        written = [
            position
            for position, leaf in enumerate(leaves if self.works_in_place else ())
            if isinstance(leaf, torch.Tensor) and not (leaf.is_leaf and leaf.requires_grad)
        ]
        call = _Call(self, structure, getattr(context, "needs_input_grad", ()), written)
        call.first_arguments = arguments, kwargs
        results = self._operator.launch(call, tuple(leaves), written)
        outputs, method_calls, attributes = call.take_outcome(leaves, results)
        for method, method_args in method_calls:
            getattr(context, method)(*method_args)
        for name, value in attributes.items():
            setattr(context, name, value)
        return outputs

    def _can_repeat(self, leaves: list[Any]) -> bool:
        # Transforms and modes must see each operator, and see it once.
        modes = _get_current_function_mode_stack()
        if (
            torch.is_grad_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack() > 0
            or not all(isinstance(mode, DeviceContext) for mode in modes)
        ):
            return False
        for leaf in leaves:
            is_plain_tensor = isinstance(leaf, torch.Tensor) and (
                type(leaf) is torch.Tensor or type(leaf) is torch.nn.Parameter
            )
            if not (_C.storage_number(leaf) != 0 if is_plain_tensor else _is_constant(leaf)):
                reason = f"a replay could not be given its {type(leaf).__name__} argument as it is"
                warn_once(f"the function {self.name}", reason)
                return False
        return True


class _Context:
    """Stands in for `ctx`, and notes what is done to it."""

    __slots__ = ("__dict__", "method_calls", "needs_input_grad")

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.method_calls: list[tuple[str, tuple[Any, ...]]] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not callable(getattr(FunctionCtx, name, None)):
            raise AttributeError(f"ctx has no attribute {name!r}")
        calls = self.method_calls
        return lambda *args, **kwargs: calls.append((name, (*args, *kwargs.values())))


@dataclass(frozen=True, eq=False)
class _Derived:
    """A tensor, by its place in the memory of an argument or of a result."""

    source: int  # Among the arguments' leaves, and then the results.
    layout: tuple[Sequence[int], Sequence[int], int] | None = None  # None for that very tensor.
    is_view: bool = True

    def rebuild(self, sources: list[Any]) -> torch.Tensor:
        source: torch.Tensor = sources[self.source]
        if self.layout is None:
            return source
        view = source.as_strided(*self.layout)
        return view if self.is_view else view.detach()


class _Call:
    """One call of a function. Once its first run is over it holds no tensor."""

    def __init__(
        self,
        function: _ReplayableFunction,
        structure: pytree.TreeSpec,
        needs_input_grad: tuple[bool, ...],
        written: list[int],
    ) -> None:
        self._function, self._structure = function, structure
        self._needs_input_grad, self._written = needs_input_grad, written
        self._default_device = [mode.device for mode in _get_current_function_mode_stack()]
        self.first_arguments: Any = None
        self._outcome: Any = None

    @untraced
    def __call__(self, *leaves: Any) -> list[torch.Tensor]:
        if self.first_arguments is None:
            with self._as_in_the_first_run():
                return self._run(pytree.tree_unflatten(leaves, self._structure), leaves)[0]
        arguments, self.first_arguments = self.first_arguments, None
        versions = _versions_of(leaves)
        results, self._outcome = self._run(arguments, leaves)
        for position, version in _versions_of(leaves).items():
            if version != versions[position] and position not in self._written:
                self._function.works_in_place = True  # So that later calls announce it.
                _C.after_unseen_write(leaves[position])
        if not all(isinstance(p, _Derived) or _is_constant(p) for p in self._outcome[0]):
            # Such an object may hold an address, as a NumPy array does.
            for position in versions:
                _C.before_reallocation(leaves[position].untyped_storage())
                _C.note_exposed(leaves[position])
            self._outcome = (*self._outcome, results)  # A second holder keeps them plain.
        return results

    def take_outcome(self, leaves: list[Any], results: list[torch.Tensor]) -> Any:
        (parts, structure, *_), self._outcome = self._outcome, None
        sources = leaves + results
        derived = {part for part in parts if isinstance(part, _Derived)}
        tensors = {part: part.rebuild(sources) for part in derived}
        return pytree.tree_unflatten(
            [tensors[part] if isinstance(part, _Derived) else part for part in parts], structure
        )

    def _run(self, arguments: Any, leaves: Sequence[Any]) -> tuple[list[torch.Tensor], Any]:
        args, kwargs = arguments
        context = _Context(self._needs_input_grad)
        leading = (context,) if self._function.takes_context else ()
        outputs = self._function.forward(*leading, *args, **kwargs)
        parts, structure = pytree.tree_flatten((outputs, context.method_calls, vars(context)))
        results, parts = _separate_results(parts, leaves)
        return results, (parts, structure)

    @contextlib.contextmanager
    def _as_in_the_first_run(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for _ in _get_current_function_mode_stack():
                mode = torch._C._pop_torch_function_stack()
                stack.callback(torch._C._push_on_torch_function_stack, mode)
            for device in self._default_device:
                stack.enter_context(torch.device(device))
            # Nothing would ever clear the casts that a replay left in autocast's cache.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield


def _versions_of(leaves: Sequence[Any]) -> dict[int, int]:
    tensors = ((i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor))
    return {i: 0 if tensor.is_inference() else tensor._version for i, tensor in tensors}


def _separate_results(
    parts: list[Any], leaves: Sequence[Any]
) -> tuple[list[torch.Tensor], list[Any]]:
    """Returns the new tensors, and `parts` with descriptions in place of its tensors."""
    tensors = [(i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    described = {id(tensor): _Derived(i) for i, tensor in tensors}
    owners = {(_C.storage_number(tensor), tensor.dtype): i for i, tensor in tensors}
    storages = {storage for storage, _ in owners}
    roots: list[torch.Tensor] = []

    def describe(tensor: torch.Tensor) -> Any:
        storage = _C.storage_number(tensor)
        if storage == 0 or tensor.is_conj() or tensor.is_neg():
            return tensor
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        if (storage, tensor.dtype) in owners:
            return _Derived(owners[storage, tensor.dtype], layout, tensor._is_view())
        root = tensor if tensor._base is None else tensor._base
        if storage in storages or root.requires_grad or root.dtype != tensor.dtype:
            return tensor
        if id(root) not in described:
            described[id(root)] = _Derived(len(leaves) + len(roots))
            roots.append(root)
        whole = described[id(root)]
        return whole if root is tensor else _Derived(whole.source, layout)

    for part in parts:
        if type(part) is torch.Tensor and id(part) not in described:
            described[id(part)] = describe(part)
    return [_C.with_own_memory(root) for root in roots], [described.get(id(p), p) for p in parts]
