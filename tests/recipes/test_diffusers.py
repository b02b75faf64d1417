"""A UNet's LoRA beside a frozen VAE and text encoder."""

import torch
from limited_training import assert_exact_under_limit, model_state, run_limited, run_plain

import torch_dtr as dtr
from examples import diffusers_lora


def training(models):
    return lambda: [*diffusers_lora.train(models, steps=2), *model_state(models.unet)]


def prepare():
    return training(diffusers_lora.make_models(torch.device("cpu")))


def test_lora():
    assert_exact_under_limit(prepare, share=0.5)


def test_the_idle_encoders_make_room_for_the_unet(tmp_path, monkeypatch):
    table_bytes = 2**26
    monkeypatch.setattr(diffusers_lora, "VOCABULARY", table_bytes // 4 // diffusers_lora.WIDTH)

    def prepare_to_offload():
        models = diffusers_lora.make_models(torch.device("cpu"))
        dtr.offload(models.vae)
        dtr.offload(models.text_encoder)
        return training(models)

    # The UNet's step cannot run in this room unless the text encoder's table leaves.
    bits, stats, _ = run_limited(prepare_to_offload, room=2**22, offload=tmp_path)
    assert bits == run_plain(prepare)
    assert stats.offloaded_bytes >= table_bytes
    assert stats.peak_bytes <= stats.limit_bytes
