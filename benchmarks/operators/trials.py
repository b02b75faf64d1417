"""The ways to run a sample. Each is the same code with and without a budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .snapshots import tensors_in

Trial = Callable[[], Any]


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: Callable[..., Any] | None = None
    takes_out: bool = False


class Inputs:
    """Makes copies of tensors that have their strides, offsets and sharing of storages."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        # Held to the end: history that alone kept them alive would be dropped.
        self._originals = {
            self._key(t): torch.empty(0, dtype=t.dtype).set_(t.untyped_storage())
            for t in tensors_in(tree)
            if t.layout == torch.strided
        }

    def copy(self, *, with_grad: bool = False, plain: bool = False) -> tuple[Any, list[Any]]:
        """The copies and their storages. In a budget they are checkpoint tensors unless `plain`."""
        storages = {
            key: torch.empty(flat.shape, dtype=flat.dtype).copy_(flat) if plain else flat.clone()
            for key, flat in self._originals.items()
        }

        def copy_one(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided:
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                copy = storages[self._key(tensor)].as_strided(*layout)
                copy = copy.conj() if tensor.is_conj() else copy
                copy = copy._neg_view() if tensor.is_neg() else copy
            else:
                copy = tensor.detach().clone()
            return copy.detach().requires_grad_(with_grad and tensor.requires_grad)

        return tree_map_only(torch.Tensor, copy_one, self._tree), list(storages.values())

    @staticmethod
    def _key(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
        return tensor.untyped_storage()._cdata, tensor.dtype


def trials_of(sample: Sample) -> dict[str, Trial]:
    """Each returns all that is to be compared, its inputs included."""
    inputs = Inputs((sample.args, sample.kwargs))

    def call(function: Callable[..., Any], **more: Any) -> Any:
        (args, kwargs), storages = inputs.copy()
        return function(*args, **kwargs | more), storages

    def plain_inputs_overwritten() -> Any:
        (args, kwargs), storages = inputs.copy(plain=True)
        results = sample.function(*args, **kwargs)
        for storage in storages:
            storage.zero_()
        return results

    def backward(create_graph: bool) -> Any:
        (args, kwargs), storages = inputs.copy(with_grad=True)
        results = sample.function(*args, **kwargs)
        outputs = [t for t in tensors_in(results) if t.requires_grad]
        leaves = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        seeds = [torch.randn_like(t) if t.layout == torch.strided else t.detach() for t in outputs]
        gradients = torch.autograd.grad(
            outputs, leaves, seeds, create_graph=create_graph, allow_unused=True
        )
        return results, gradients, storages

    def out() -> Any:
        results, _ = call(sample.function)
        targets = tree_map_only(torch.Tensor, torch.zeros_like, results)
        return call(sample.function, out=targets), targets

    trials: dict[str, Trial] = {
        "forward": lambda: call(sample.function),
        "plain inputs": plain_inputs_overwritten,
    }
    if any(t.requires_grad for t in tensors_in((sample.args, sample.kwargs))):
        trials["backward"] = lambda: backward(False)
        # Only then are backward operators recorded and replayed themselves.
        trials["create_graph"] = lambda: backward(True)
    if (in_place := sample.in_place) is not None:
        trials["in place"] = lambda: call(in_place)
    if sample.takes_out:
        trials["out="] = out
    return trials
