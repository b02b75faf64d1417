"""How large a batch or a sequence fits."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from ._budget import budget
from ._options import Limit

_PRECISION = 0.05
_CONFIRMING_RUNS = 3  # The second is the first with optimizer state, and holes build up after it.
_FAR_TOO_LARGE = 1 << 40


def largest(
    step: Callable[[int], object],
    limit: Limit = "auto",
    *,
    at_least: int = 1,
    at_most: int | None = None,
    **options: Any,
) -> int:
    """The largest whole `n`, to within 5%, for which `step(n)` runs repeatedly under the limit.

    It really runs `step`, many times, and some runs end in an out-of-memory error. So `step` should
    begin with `zero_grad()`, and its updates to the weights should not matter.

    Args:
        step: Makes a batch of size `n`, or a sequence of length `n`, and trains on it.
        limit: As for `budget`. So are the other options.
        at_least: The first size to try. If it does not fit, its BudgetExceeded is raised.
        at_most: The largest size to try, such as a model's longest sequence.
    """
    if limit is None or limit == "min" or options.get("strict") is False:
        raise ValueError("largest needs a strict limit: give a size or 'auto', and no strict=False")
    if at_least < 1 or (at_most is not None and at_most < at_least):
        raise ValueError("at_least must be 1 or more, and at_most no less than that")
    scope = budget(limit, **{**options, "strict": True})

    def fits(size: int, runs: int = 1) -> bool:
        try:
            for _ in range(runs):
                with scope:
                    step(size)
        except torch.OutOfMemoryError:
            if size == at_least:
                raise
        else:
            return True
        gc.collect()  # A traceback may hold the failed step's tensors in a cycle.
        return False

    fits(at_least)
    good, bad = at_least, (_FAR_TOO_LARGE if at_most is None else at_most) + 1
    while bad - good > max(1, _PRECISION * good / 2):
        size = min(2 * good, (good + bad) // 2)
        if at_most is not None and bad > at_most and 2 * good >= at_most:
            size = at_most
        good, bad = (size, bad) if fits(size) else (good, size)
    if at_most is None and bad > _FAR_TOO_LARGE:
        raise ValueError("every size fits; step(n) must take more memory for a larger n")
    while not fits(good, _CONFIRMING_RUNS):
        good = max(at_least, min(good - 1, int(good * (1 - _PRECISION / 2))))
    return good
