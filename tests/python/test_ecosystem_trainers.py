"""Hugging Face's Trainer and Lightning, with nothing added but the budget."""

import pickle

import lightning
import offloading
import pytest
import torch
import transformers
from lightning.pytorch.tuner import Tuner
from limited_training import assert_exact_under_limit, model_state
from support import assert_same_bits, room_for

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


@pytest.mark.parametrize("is_added_first", [False, True])
def test_the_hugging_face_callback_logs_and_lets_the_trainer_find_a_batch_size(
    tmp_path, is_added_first
):
    config = transformers.GPT2Config(n_layer=4, n_embd=32, n_head=2, vocab_size=128)
    model, rows = transformers.GPT2LMHeadModel(config), torch.randint(128, (64, 64))
    trainer = huggingface_trainer.make_trainer(model, rows, str(tmp_path), batch=32, steps=2)
    trainer.args.auto_find_batch_size, trainer.args.logging_steps = True, 1
    callback = pickle.loads(pickle.dumps(for_transformers.BudgetCallback(room_for(24))))
    if is_added_first:
        trainer.add_callback(callback)
    callback.attach(trainer)
    assert trainer.callback_handler.callbacks[0] is callback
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


class Regression(lightning.LightningModule):
    """Mostly weights, in a form that both trainers take."""

    def __init__(self, offloads=False):
        super().__init__()
        self.layers, self.offloads = offloading.make_model(), offloads
        if offloads:
            dtr.offload(self)

    def forward(self, inputs):
        return {"loss": (self.layers(inputs) - 1).square().mean()}

    def training_step(self, batch, index):
        return self(**batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return dtr.offload(optimizer) if self.offloads else optimizer


ROWS = [{"inputs": row} for row in offloading.make_batch()[:16]]


def test_the_hugging_face_callback_resumes_with_offloaded_state(tmp_path):
    def train(model, callbacks=(), resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, report_to=[], use_cpu=True, disable_tqdm=True
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=ROWS,
            optimizers=(model.configure_optimizers(), None),
            callbacks=list(callbacks),
        ).train(resume)
        return dict(model.state_dict())

    want = train(Regression())
    callback = for_transformers.BudgetCallback(offloading.limit_of(1.5), offload=tmp_path)
    got = train(Regression(offloads=True), [callback], str(tmp_path / "checkpoint-2"))
    offloading.assert_offloaded_within_limit(callback.run)
    assert_same_bits(got, want)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_lightning_callback_resumes_with_offloaded_state(tmp_path):
    def fit(model, epochs, callbacks=(), resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            default_root_dir=tmp_path,
            callbacks=list(callbacks),
            **quiet,
        )
        trainer.fit(model, torch.utils.data.DataLoader(ROWS, batch_size=8), ckpt_path=resume)
        return dict(model.state_dict()), trainer.checkpoint_callback.best_model_path

    want, saved = fit(Regression(), 2)[0], fit(Regression(), 1)[1]
    callback = for_lightning.BudgetCallback(offloading.limit_of(1.5), offload=tmp_path)
    got, _ = fit(Regression(offloads=True), 2, [callback], saved)
    offloading.assert_offloaded_within_limit(callback.run)
    assert_same_bits(got, want)
