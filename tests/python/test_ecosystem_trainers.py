"""Hugging Face's Trainer and Lightning, with nothing added but the budget."""

import pickle

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.tuner import Tuner
from limited_training import assert_exact_under_limit, model_state
from support import room_for

import torch_dtr as dtr
from examples import huggingface_trainer, lightning_trainer
from torch_dtr.integrations import lightning as for_lightning
from torch_dtr.integrations import transformers as for_transformers


@pytest.fixture(autouse=True)
def _train_on_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_hugging_face_trainer(lora, tmp_path):
    config = transformers.GPT2Config(
        n_layer=4, n_embd=32, n_head=2, vocab_size=128, bos_token_id=0, eos_token_id=0
    )

    def prepare():
        model = transformers.GPT2LMHeadModel(config)
        if lora:
            model = huggingface_trainer.add_lora(model)
        rows = torch.randint(config.vocab_size, (16, 64))
        trainer = huggingface_trainer.make_trainer(model, rows, str(tmp_path), batch=8, steps=3)
        return lambda: [torch.tensor(trainer.train().training_loss), *model_state(model)]

    assert_exact_under_limit(prepare, share=0.5)


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_with_validation_accumulation_clipping_and_saving(tmp_path):
    def prepare():
        model = lightning_trainer.Classifier(depth=8, width=8)
        training, validation = (lightning_trainer.random_batches(n, size=8) for n in (2, 1))
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

        def train():
            trainer.fit(model, training, validation)
            saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
            loss = trainer.callback_metrics["validation_loss"]
            return [loss, *model_state(model), *saved.values()]

        return train

    assert_exact_under_limit(prepare)


def test_the_hugging_face_callback_logs_and_lets_the_trainer_find_a_batch_size(tmp_path):
    config = transformers.GPT2Config(n_layer=4, n_embd=32, n_head=2, vocab_size=128)
    model, rows = transformers.GPT2LMHeadModel(config), torch.randint(128, (64, 64))
    trainer = huggingface_trainer.make_trainer(model, rows, str(tmp_path), batch=32, steps=2)
    trainer.args.auto_find_batch_size, trainer.args.logging_steps = True, 1
    callback = pickle.loads(pickle.dumps(for_transformers.BudgetCallback(room_for(24))))
    callback.attach(trainer)
    trainer.train()
    assert 4 < trainer._train_batch_size < 32
    logged = [entry for entry in trainer.state.log_history if "dtr/peak_bytes" in entry]
    recomputed = sum(entry["dtr/recomputed_ops"] for entry in logged)
    assert recomputed == callback.run.stats.recomputed_ops > 0
    assert logged[-1]["dtr/peak_bytes"] <= callback.run.stats.limit_bytes


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_the_lightning_callback_logs_and_lets_the_tuner_find_a_batch_size(tmp_path):
    class Scalable(lightning_trainer.Classifier):
        batch_size = 2

        def val_dataloader(self):
            return lightning_trainer.random_batches(1, size=2)

        def train_dataloader(self):
            return lightning_trainer.random_batches(8, size=self.batch_size)

    model = Scalable(depth=8, width=8)
    callback = pickle.loads(pickle.dumps(for_lightning.BudgetCallback(room_for(40))))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, default_root_dir=tmp_path, callbacks=[callback], **quiet
    )
    with dtr.budget(room_for(40), device="cpu"):  # The Tuner leaves out the callbacks.
        size = Tuner(trainer).scale_batch_size(model, steps_per_trial=1, max_trials=8)
    assert 4 <= size < 64
    trainer.fit(model)
    assert trainer.callback_metrics["dtr/recomputed_ops"] > 0
    assert callback.run.stats.peak_bytes <= callback.run.stats.limit_bytes
