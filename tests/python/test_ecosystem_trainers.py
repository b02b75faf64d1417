"""Hugging Face's Trainer and Lightning, with nothing added but the budget."""

import lightning
import pytest
import torch
import transformers
from limited_training import assert_exact_under_limit, model_state

from examples import huggingface_trainer, lightning_trainer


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
