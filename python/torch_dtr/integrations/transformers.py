"""A budget for Hugging Face's Trainer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from .._options import Limit
from .._patching import patch
from ._training_budget import TrainingBudget


class BudgetCallback(TrainingBudget, TrainerCallback):
    """Trains under `torch_dtr.budget(limit, **options)`, and logs its statistics as `dtr/...`.

    The Trainer has no event for an exception. If you catch one and go on, call `close()`.
    """

    def __init__(self, limit: Limit, **options: Any) -> None:
        super().__init__(limit, **options)
        self._is_held = False  # Whether the budget is open for a whole method of the Trainer.
        if self.offloads_model:
            _patch_trainer()

    def attach(self, trainer: Any) -> None:
        """Puts it ahead of the reporting callbacks, so that TensorBoard and the like see it too."""
        if self in trainer.callback_handler.callbacks:
            trainer.remove_callback(self)
        trainer.callback_handler.callbacks.insert(0, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_held:
            self.open(args.device)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any
    ) -> None:
        if logs is not None and "loss" in logs:
            logs.update(figures := self.take_figures())
            state.log_history[-1].update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_held:
            self.close(failed=False)

    def _run_in_budget(
        self, device: torch.device | None, run: Callable[[], Any], is_training: bool
    ) -> Any:
        if self._is_held:
            return run()
        self.open(device, is_training)
        self._is_held = has_failed = True
        try:
            result = run()
            has_failed = False
        finally:
            self._is_held = False
            self.close(has_failed)
        return result


@functools.cache
def _patch_trainer() -> None:
    """The Trainer moves its model and resumes before it tells any callback."""
    methods = dict.fromkeys(("train", "evaluate", "predict", "save_model"), _in_callbacks_budget)
    without_it = "Put the Trainer in a block instead: with torch_dtr.budget(...):"
    patch(Trainer, "", without_it, __init__=_made_in_callbacks_budget, **methods)


def _find_offloading_callback(callbacks: Any) -> BudgetCallback | None:
    found = (one for one in callbacks or () if isinstance(one, BudgetCallback))
    return next((one for one in found if one.offloads_model), None)


def _made_in_callbacks_budget(make: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(make)

    def make_in_budget(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        callback = _find_offloading_callback(given.get("callbacks"))
        if callback is None:
            return make(*args, **kwargs)
        device = getattr(given.get("args"), "device", None)
        return callback._run_in_budget(device, lambda: make(*args, **kwargs), is_training=False)

    return make_in_budget


def _in_callbacks_budget(method: Callable[..., Any]) -> Callable[..., Any]:
    def run_in_budget(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method, self, *args, **kwargs)
        callback = _find_offloading_callback(self.callback_handler.callbacks)
        if callback is None:
            return run()
        return callback._run_in_budget(self.args.device, run, method.__name__ == "train")

    return run_in_budget
