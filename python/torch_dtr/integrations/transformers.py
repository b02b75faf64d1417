"""A budget for Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from ._training_budget import TrainingBudget


class BudgetCallback(TrainingBudget, TrainerCallback):
    """Trains under `torch_dtr.budget(limit, **options)`, and logs its statistics as `dtr/...`.

    The Trainer has no event for an exception. If you catch one and go on, call `close()`.
    """

    def attach(self, trainer: Any) -> None:
        """Adds it ahead of the reporting callbacks, so that TensorBoard and the like see it too."""
        trainer.callback_handler.callbacks.insert(0, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.open(args.device)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any
    ) -> None:
        if logs is not None and "loss" in logs:
            logs.update(figures := self.take_figures())
            state.log_history[-1].update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close(failed=False)
