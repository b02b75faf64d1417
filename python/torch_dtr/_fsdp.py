"""Recomputes inside FSDP2's own gathers; see Note [Suspended weights].

Weights that are freed without having been suspended are treated as any that are overwritten: they
are copied, or what was computed from them is kept. So each doubt here costs only memory.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._kernels.fallback import postpone_warning, warn_once
from ._kernels.untraced import skipped, untraced
from ._native import _C

_SUBJECT = "blocks that FSDP2 shards"


@dataclass
class _Pass:
    """A group's forward or backward pass, which began with nothing doubtful in its history."""

    state: str  # FSDP2's name for it.
    first_node: int = field(default_factory=torch.autograd._get_sequence_nr)


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
_suspended_versions: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def hook_parameter_groups(module: ModuleType) -> None:
    try:
        group = module.FSDPParamGroup
        to_unsharded, to_sharded = group._to_unsharded, group._to_sharded
        pre_forward, post_forward = group.pre_forward, group.post_forward
    except AttributeError as error:
        postpone_warning(_SUBJECT, f"this version is not understood ({error!r})")
        return
    # As FSDP2 finds the outputs that it hooks.
    list_outputs = getattr(module, "collect_grad_tensors", tree_leaves)

    @functools.wraps(to_unsharded)
    @skipped
    def unshard_and_resume(self: Any) -> None:
        to_unsharded(self)
        _tell(_after_gather, self)

    @functools.wraps(pre_forward)
    @skipped
    def begin_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(_before_forward, self)
        return pre_forward(self, *args, **kwargs)

    @functools.wraps(post_forward)
    @skipped
    def end_forward(self: Any, module: Any, input: Any, output: Any) -> Any:
        if not _tell(_after_forward, self, output, list_outputs):
            return post_forward(self, module, input, output)
        # Sharding over a smaller mesh clones the weights, and that must not be recorded.
        with closing(_C.Paused()):
            return post_forward(self, module, input, output)

    @functools.wraps(to_sharded)
    @skipped
    def suspend_and_shard(self: Any) -> None:
        _tell(_before_freeing, self)
        to_sharded(self)

    group._to_unsharded, group._to_sharded = unshard_and_resume, suspend_and_shard
    group.pre_forward, group.post_forward = begin_forward, end_forward


def _tell(listener: Callable[..., bool | None], *arguments: Any) -> bool | None:
    return None if torch.compiler.is_compiling() else _tell_untraced(listener, *arguments)


@untraced
def _tell_untraced(listener: Callable[..., bool | None], *arguments: Any) -> bool | None:
    try:
        return listener(*arguments)
    except (AttributeError, TypeError) as error:
        warn_once(_SUBJECT, error)
        return None


def _after_gather(group: Any) -> None:
    if (versions := _suspended_versions.pop(group, None)) is not None:
        _C.resume(_weights(group), _shards(group), versions == _versions(group))
    if _C.is_intercepting():
        _C.keep_to_plain_peak([])
        _C.note_gather(_weights(group), _shards(group))
        _passes[group] = _Pass(group._training_state.name)


def _before_forward(group: Any) -> None:
    """The weights may still be there from the last backward pass, or from unshard()."""
    if _C.is_intercepting() and group.is_unsharded and not _C.does_history_read(_weights(group)):
        _passes[group] = _Pass("FORWARD")


def _after_forward(group: Any, output: Any, list_outputs: Callable[[Any], Iterable[Any]]) -> bool:
    """Returns whether the weights are suspended."""
    began = _passes.pop(group, None)
    if not _C.is_intercepting():
        return False
    _C.keep_to_plain_peak([])
    if began is None or began.state != "FORWARD" or group._training_state.name != "FORWARD":
        return False
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward or not group._reshard_after_forward or not group.unshard_in_backward:
        return False
    # FSDP2 gathers again when backward reaches an output, so no node may be later than those.
    next_node = torch.autograd._get_sequence_nr()
    nodes = [leaf.grad_fn for leaf in list_outputs(output) if isinstance(leaf, torch.Tensor)]
    ends_in_output = any(node and node._sequence_nr() == next_node - 1 for node in nodes)
    return (ends_in_output or next_node == began.first_node) and _suspend(group)


def _before_freeing(group: Any) -> None:
    """After backward, what is left is of a retained graph or of another forward pass."""
    began = _passes.pop(group, None)
    if not _C.is_intercepting():
        return
    # The same first node means that the pass has made none, as create_graph=True would.
    if began == _Pass("PRE_BACKWARD") and group._training_state.name == "POST_BACKWARD":
        _suspend(group)
    _C.keep_to_plain_peak(_weights(group))


def _suspend(group: Any) -> bool:
    # An extension, such as float8's, may gather other bytes from the same shard.
    if any(hasattr(p._sharded_local_tensor, "fsdp_pre_all_gather") for p in group.fsdp_params):
        return False
    versions = _versions(group)
    _C.suspend(_weights(group), _shards(group))
    _suspended_versions[group] = versions
    return True


def _weights(group: Any) -> list[torch.Tensor]:
    return [weight for p in group.fsdp_params for weight in p.all_gather_outputs]


def _shards(group: Any) -> list[torch.Tensor]:
    return [p._sharded_param_data for p in group.fsdp_params]


def _versions(group: Any) -> list[int]:
    """They show the writes of a thread that has no budget."""
    shards = [*_shards(group), *(p.sharded_param for p in group.fsdp_params)]
    return [shard._version for shard in shards if not shard.is_inference()]
