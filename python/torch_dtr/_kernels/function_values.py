"""Takes the tensors out of what an autograd.Function's forward pass leaves, and puts them back."""

import dataclasses
import enum
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._native import _C

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, type),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change before a replay, and holds no tensor's address."""
    if isinstance(value, _CONSTANTS) or inspect.isbuiltin(value):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return all(is_constant(getattr(value, field.name)) for field in dataclasses.fields(value))
    is_number = type(value).__module__ == "numpy" and not hasattr(value, "__len__")
    return is_number or (inspect.isfunction(value) and not value.__closure__)


def is_shape(value: Any) -> bool:
    """pytree would make a tuple of it."""
    return isinstance(value, torch.Size)


@dataclasses.dataclass(frozen=True, eq=False)
class _Derived:
    """A tensor, by its place in the memory of an argument or of a result."""

    source: int  # Among the arguments' leaves, and then the results.
    layout: tuple[Sequence[int], Sequence[int], int] | None = None  # None for that very tensor.
    is_view: bool = True
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def rebuild(self, sources: list[Any]) -> torch.Tensor:
        tensor: torch.Tensor = sources[self.source]
        if self.layout is not None:
            tensor = tensor.as_strided(*self.layout)
            tensor = tensor if self.is_view else tensor.detach()
        vars(tensor).update(self.attributes)
        return tensor


class Outcome:
    """A forward pass's outputs and `ctx`, with descriptions in place of their tensors."""

    def __init__(
        self, outputs: Any, context: dict[str, Any], arguments: Any, leaves: Sequence[Any]
    ) -> None:
        self.names_in_context = list(context)
        #: Something that was left, and through which memory may be reached unseen.
        self.hazard: str | None = None
        tensors = [(i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._first_result = len(leaves)
        self._arguments = [tensor for _, tensor in tensors]
        self._owners = {(_C.storage_number(t), t.dtype): i for i, t in tensors}
        self._described: dict[int, Any] = {id(tensor): _Derived(i) for i, tensor in tensors}
        self._roots: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []

        # A container keeps its identity if the caller has it too, or if it holds no tensor.
        shared = set(map(id, _containers_in(arguments)))
        parts, self._structure = pytree.tree_flatten(
            (outputs, context), is_leaf=lambda v: id(v) in shared or not _holds_tensor(v)
        )
        self._parts = [self._describe(part) for part in parts]
        self._roots.clear()

    def give_results(self) -> list[torch.Tensor]:
        """After a hazard we hold them too, which keeps them plain."""
        results = self._results
        if self.hazard is None:
            self._results = []
        return results

    def rebuild(self, sources: list[Any]) -> Any:
        tensors = {p: p.rebuild(sources) for p in {p for p in self._parts if type(p) is _Derived}}
        parts = [tensors[part] if type(part) is _Derived else part for part in self._parts]
        return pytree.tree_unflatten(parts, self._structure)

    def _describe(self, part: Any) -> Any:
        if id(part) in self._described:
            return self._described[id(part)]
        if isinstance(part, torch.Tensor):
            self._described[id(part)] = self._describe_tensor(part)
            return self._described[id(part)]
        for leaf in pytree.tree_leaves(part):
            if not (isinstance(leaf, torch.Tensor) or is_constant(leaf)):
                self.hazard = f"the {type(leaf).__name__} that it leaves"
        return part

    def _describe_tensor(self, tensor: torch.Tensor) -> Any:
        """What is unusual stays as it is, and so in memory."""
        storage, attributes = _C.storage_number(tensor), vars(tensor)
        has_graph = tensor.requires_grad and (not tensor._is_view() or tensor.grad_fn is not None)
        is_usual = type(tensor) is torch.Tensor and storage != 0 and not has_graph
        if not is_usual or tensor.is_conj() or tensor.is_neg():
            return tensor
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        if (storage, tensor.dtype) in self._owners:
            owner = self._owners[storage, tensor.dtype]
            return _Derived(owner, layout, tensor._is_view(), attributes)
        root = tensor if tensor._base is None else tensor._base
        is_arguments = any(storage == number for number, _ in self._owners)
        if is_arguments or root.requires_grad or root.dtype != tensor.dtype:
            return tensor
        if id(root) not in self._described:
            source = self._first_result + len(self._results)
            self._described[id(root)] = _Derived(source, attributes=vars(root))
            self._roots.append(root)
            self._results.append(self._with_own_memory(root))
        whole = self._described[id(root)]
        if root is tensor or type(whole) is not _Derived:
            return whole if root is tensor else tensor
        return _Derived(whole.source, layout, attributes=attributes)

    def _with_own_memory(self, root: torch.Tensor) -> torch.Tensor:
        copy = _C.with_own_memory(root)
        for storage in (t.untyped_storage() for t in self._arguments if copy is not root):
            if 0 <= root.data_ptr() - storage.data_ptr() < storage.nbytes():
                self.hazard = "a tensor that it has made from NumPy"
                return root
        return copy


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))


def _containers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(item)
