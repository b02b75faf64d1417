"""A budget for Lightning's Trainer."""

import sys
from typing import TYPE_CHECKING, Any

import torch

from .._adapters.lightning import note_offloading
from ._training_budget import TrainingBudget

# The same library is published under two names, and a Trainer takes only its own callbacks.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class BudgetCallback(TrainingBudget, Callback):
    """Trains under `torch_dtr.budget(limit, **options)`, and logs its statistics as `dtr/...`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.offloads_model:
            note_offloading(trainer.strategy)
            self.open(trainer.strategy.root_device, is_training=stage == "fit")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.offloads_model:
            self.open(trainer.strategy.root_device)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # Lightning would copy a plain number to the device, and that waits for the device.
        figures = {n: torch.tensor(v, device="cpu") for n, v in self.take_figures().items()}
        pl_module.log_dict(figures, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self.offloads_model:
            self.close(failed=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.close(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.close()
