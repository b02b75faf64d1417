"""What held the memory, and what to do about it."""

import copy
from collections import Counter
from typing import Any

from ._native import _C, BudgetExceeded

_KINDS = ("weights", "gradients", "optimizer state", "activations", "workspace", "other")


class Explanation:
    """Memory at one moment by kind, module and reason, with remedies. Prints as a table."""

    def __init__(self, native: _C.Explanation) -> None:
        self._text = str(native)
        holdings = [
            {"kind": kind, **_split(label), "reason": reason or None, "remedy": remedy or None}
            | {"bytes": size}
            for kind, label, reason, remedy, size in native.holdings()
        ]
        self._dict = {
            "device": native.device,
            "peak_bytes": native.peak_bytes,
            "requested_bytes": native.requested_bytes,
            "suggested_limit_bytes": native.suggested_limit_bytes,
            "by_kind": dict.fromkeys(_KINDS, 0) | _sum_by("kind", holdings),
            "by_module": _sum_by("module", holdings),
            "by_reason": _sum_by("reason", holdings),
            "holdings": holdings,
            "recomputed": [
                {
                    **_split(label),
                    "operators": operators,
                    "seconds": seconds,
                    "tiled_operators": tiled,
                    "split_operators": split,
                }
                for label, operators, seconds, tiled, split in native.recomputed()
            ],
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON. Sizes are bytes."""
        return copy.deepcopy(self._dict)

    def __repr__(self) -> str:
        return self._text


def _split(label: str) -> dict[str, str | None]:
    """A label is "path (Class)", or for an outermost module its class."""
    path, bracket, kind = label.rpartition(" (")
    if not bracket:
        return {"module": label or None, "module_class": label or None}
    return {"module": path, "module_class": kind.removesuffix(")")}


def _sum_by(key: str, holdings: list[dict[str, Any]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for holding in holdings:
        if holding[key] is not None:
            sums[holding[key]] += holding["bytes"]
    return dict(sums.most_common())


def give_refusals_explanations() -> None:
    """PyTorch makes the exception from its message alone, by which we find the rest."""

    def initialize(error: BudgetExceeded, *args: Any) -> None:
        super(BudgetExceeded, error).__init__(*args)
        has_message = bool(args) and isinstance(args[0], str)
        native = _C.find_refusal(args[0].encode(errors="replace").decode()) if has_message else None
        error.explanation = None if native is None else Explanation(native)

    BudgetExceeded.__init__ = initialize  # type: ignore[assignment, method-assign]
