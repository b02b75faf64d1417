"""What the callbacks share."""

from typing import Any

import torch

from .._budget import Run, budget
from .._options import Limit

_COUNTERS = ("evictions", "recomputed_ops", "planned_steps", "recompute_seconds")


class TrainingBudget:
    """Opens a budget in the process that trains, and so can be pickled and sent to workers."""

    def __init__(self, limit: Limit, **options: Any) -> None:
        budget(limit, **options)  # Mistakes show where they are made.
        self._limit, self._options = limit, options
        self._open: budget | None = None
        self._reported: dict[str, float] = {}
        #: That of the latest training in this process, for its `stats` and `explain()`.
        self.run: Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None, "run": None}

    def open(self, device: torch.device) -> None:
        self.close()  # A batch-size finder starts again without ending.
        scope = budget(self._limit, **{"device": device, **self._options})
        self.run, self._open, self._reported = scope.__enter__(), scope, {}

    def close(self, failed: bool = True) -> None:
        """Ends the budget, if training has not. After a failure its log says that it is partial."""
        scope, self._open = self._open, None
        if scope is not None:
            scope.__exit__(None, RuntimeError() if failed else None, None)

    def take_figures(self) -> dict[str, float]:
        """The peak so far, and what has been counted since the last call."""
        if self.run is None:
            return {}
        stats, before = self.run.stats, self._reported
        self._reported = {name: getattr(stats, name) for name in _COUNTERS}
        counted = {
            f"dtr/{n}": float(total - before.get(n, 0)) for n, total in self._reported.items()
        }
        return {"dtr/peak_bytes": float(stats.peak_bytes), **counted}
