"""Recomputes inside FSDP2's own gathers; see Note [Suspended weights].

Weights that are freed without having been suspended are treated as any that are overwritten: they
are copied, or what was computed from them is kept. So each doubt here costs only memory.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._kernels.fallback import postpone_warning
from ._kernels.untraced import untraced
from ._native import _C


@dataclass
class _Gather:
    """A group's latest gather, until its weights are freed."""

    purpose: str  # FSDP2's name for its state then.
    first_node: int  # Autograd's number for the first node made since.


_gathers: weakref.WeakKeyDictionary[Any, _Gather] = weakref.WeakKeyDictionary()
_suspended_versions: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def hook_parameter_groups(module: ModuleType) -> None:
    group = module.FSDPParamGroup
    unshard, post_forward, shard = group._to_unsharded, group.post_forward, group._to_sharded

    @functools.wraps(unshard)
    def unshard_and_resume(self: Any) -> None:
        was_unsharded = self.is_unsharded
        unshard(self)
        if not was_unsharded:
            _tell(_after_gather, self)

    @functools.wraps(post_forward)
    def suspend_and_post_forward(self: Any, module: Any, input: Any, output: Any) -> Any:
        _tell(_after_forward, self, output)
        if torch.compiler.is_compiling() or self not in _suspended_versions:
            return post_forward(self, module, input, output)
        # Sharding over a smaller mesh clones the weights, and that must not be recorded.
        with closing(_C.Paused()):
            return post_forward(self, module, input, output)

    @functools.wraps(shard)
    def suspend_and_shard(self: Any) -> None:
        _tell(_before_freeing, self)
        shard(self)

    group._to_unsharded = unshard_and_resume
    group.post_forward = suspend_and_post_forward
    group._to_sharded = suspend_and_shard


def _tell(listener: Callable[..., None], *arguments: Any) -> None:
    if not torch.compiler.is_compiling():
        _tell_untraced(listener, *arguments)


@untraced
def _tell_untraced(listener: Callable[..., None], *arguments: Any) -> None:
    try:
        listener(*arguments)
    except AttributeError as error:
        postpone_warning("blocks that FSDP2 shards", f"this version is not understood ({error!r})")


def _after_gather(group: Any) -> None:
    if (versions := _suspended_versions.pop(group, None)) is not None:
        _C.resume(_weights(group), versions == _versions(group))
    if _C.is_intercepting():
        _C.expect_suspension()
        _gathers[group] = _Gather(group._training_state.name, torch.autograd._get_sequence_nr())


def _after_forward(group: Any, output: Any) -> None:
    """FSDP2 gathers again when backward reaches an output, so no node may be later than those."""
    gather = _gathers.pop(group, None)
    if gather is None or gather.purpose != "FORWARD" or not group._reshard_after_forward:
        return
    if group._training_state.name != "FORWARD" or torch._C._current_graph_task_id() != -1:
        return
    next_node = torch.autograd._get_sequence_nr()
    nodes = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    ends_in_output = any(node and node._sequence_nr() == next_node - 1 for node in nodes)
    if group.unshard_in_backward and (ends_in_output or next_node == gather.first_node):
        _suspend(group)


def _before_freeing(group: Any) -> None:
    """After backward, what is left is of a retained graph or of another forward pass."""
    gather = _gathers.pop(group, None)
    if gather is None or gather.purpose != "PRE_BACKWARD":
        return
    made_no_node = torch.autograd._get_sequence_nr() == gather.first_node
    if group._training_state.name == "POST_BACKWARD" and made_no_node:
        _suspend(group)


def _suspend(group: Any) -> None:
    # An extension, such as float8's, may gather other bytes from the same shard.
    if any(hasattr(p._sharded_local_tensor, "fsdp_pre_all_gather") for p in group.fsdp_params):
        return
    versions = _versions(group)
    _C.suspend(_weights(group), [p._sharded_param_data for p in group.fsdp_params])
    _suspended_versions[group] = versions


def _weights(group: Any) -> list[torch.Tensor]:
    return [weight for p in group.fsdp_params for weight in p.all_gather_outputs]


def _versions(group: Any) -> list[int]:
    shards = [t for p in group.fsdp_params for t in (p.sharded_param, p._sharded_param_data)]
    return [shard._version for shard in shards if not shard.is_inference()]
