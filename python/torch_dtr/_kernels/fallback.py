"""What is not understood runs as it would without us, and its tensors stay resident."""

import warnings

_given: set[tuple[str, str]] = set()
_postponed: list[tuple[str, str]] = []


class NotUnderstoodError(Exception):
    """Its text says why, as a clause."""


def warn_once(subject: str, reason: str | Exception) -> None:
    """Any error but NotUnderstoodError means that a library's internals have moved."""
    if not isinstance(reason, str | NotUnderstoodError):
        reason = f"this version is not understood ({reason!r})"
    if (subject, str(reason)) in _given:
        return
    _given.add((subject, str(reason)))
    warnings.warn(
        f"torch_dtr cannot recompute {subject}: {reason}. "
        "The values stay right, but the tensors involved stay resident.",
        stacklevel=3,
    )


def postpone_warning(subject: str, reason: str) -> None:
    """Until a budget opens or ends, as a program without one loses nothing."""
    _postponed.append((subject, reason))


def give_postponed_warnings() -> None:
    while _postponed:
        warn_once(*_postponed.pop())
