"""TRL's SFT, DPO and GRPO, with its fused head."""

import pytest
import torch
from limited_training import assert_exact_under_limit, model_state
from support import assert_replays_exactly

from examples import trl_training


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("model"))
    trl_training.save_tiny_model(folder)
    return folder


def training(method, folder, **changes):
    def prepare():
        settings = {"use_cpu": True, "bf16": False} | changes
        trainer = trl_training.make_trainer(method, folder, folder, steps=2, **settings)
        head = trainer.model.lm_head.weight.detach().clone()

        def train():
            loss = trainer.train().training_loss
            assert not torch.equal(trainer.model.lm_head.weight, head), "nothing was learned"
            return [torch.tensor(loss), *model_state(trainer.model)]

        return train

    return prepare


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_trainer(method, folder):
    assert_exact_under_limit(training(method, folder), share=0.6)


def test_grpo_with_a_reference_model(folder):
    assert_exact_under_limit(training("grpo", folder, beta=0.1), share=0.6)


def test_sft_in_bf16_which_is_trls_default(folder):
    prepare = training("sft", folder, bf16=None, per_device_train_batch_size=4)
    assert_exact_under_limit(prepare, share=0.7)


def test_trls_own_checkpointing_may_stay_on(folder):
    shallow = {"num_hidden_layers": 2}  # Evicting everything takes long in a deep model.
    prepare = training("sft", folder, activation_checkpointing=None, model_init_kwargs=shallow)

    def program():
        train = prepare()
        return train()

    assert_replays_exactly(program)
