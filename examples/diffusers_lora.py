"""Trains a LoRA for a diffusers UNet beside a frozen VAE and text encoder, under a memory limit.

python examples/diffusers_lora.py --budget 64MiB
"""

import argparse
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel

import torch_dtr as dtr

BATCH, PIXELS, WORDS, VOCABULARY, WIDTH = 4, 64, 16, 256, 32


@dataclass
class Models:
    vae: AutoencoderKL
    text_encoder: CLIPTextModel
    unet: UNet2DConditionModel


def make_models(device: torch.device) -> Models:
    """Stable Diffusion's three models, at a tiny size."""
    vae = AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
    )
    text_config = CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    text_encoder = CLIPTextModel(text_config)
    unet = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )
    for model in (vae, text_encoder, unet):
        model.requires_grad_(False).to(device)
    unet.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return Models(vae.eval(), text_encoder.eval(), unet)


def denoising_loss(
    models: Models, scheduler: DDPMScheduler, images: Tensor, text: Tensor
) -> Tensor:
    with torch.no_grad():
        latents = models.vae.encode(images).latent_dist.sample() * models.vae.config.scaling_factor
        prompts = models.text_encoder(text).last_hidden_state
    noise = torch.randn_like(latents)
    times = torch.randint(len(scheduler), (len(images),), device=images.device)
    prediction = models.unet(scheduler.add_noise(latents, noise, times), times, prompts).sample
    return F.mse_loss(prediction, noise)


def train(models: Models, steps: int) -> list[Tensor]:
    scheduler, device = DDPMScheduler(), models.unet.device
    adapters = [weight for weight in models.unet.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        images = torch.randn(BATCH, 3, PIXELS, PIXELS, device=device)
        text = torch.randint(VOCABULARY, (BATCH, WORDS), device=device)
        loss = denoising_loss(models, scheduler, images, text)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        losses.append(loss.detach().clone())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="64MiB", help="a size, 'auto' or 'none'")
    parser.add_argument("--offload", help="where idle weights go: a folder, or on a GPU 'host'")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    models = make_models(device)
    if options.offload:  # These two are idle while the UNet runs.
        dtr.offload(models.vae)
        dtr.offload(models.text_encoder)

    limit = None if options.budget == "none" else options.budget
    with dtr.budget(limit, offload=options.offload) as run:  # Added.
        losses = train(models, options.steps)
    print(f"loss {losses[-1]:.4f}\n{run.stats}")


if __name__ == "__main__":
    main()
