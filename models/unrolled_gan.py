"""An unrolled GAN (Metz et al., 2017) on a ring of Gaussians: backward runs through backward."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus

from models.workload import Batch, Recipe, own_loss

_NOISE = 16
_MODES = 8
_INNER_RATE = 0.1


def _perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class UnrolledGan(nn.Module):
    def __init__(self, width: int, unrolled_steps: int) -> None:
        super().__init__()
        self.generator = _perceptron(_NOISE, width, width, 2)
        self.critic = _perceptron(2, width, width, 1)
        self.unrolled_steps = unrolled_steps

    def forward(self, real: Tensor) -> Tensor:
        """The sum of both players' losses, each of which reaches only its own player's weights."""
        fake = self.generator(torch.randn(len(real), _NOISE, dtype=real.dtype, device=real.device))
        weights: dict[str, Tensor] = dict(self.critic.named_parameters())
        critic_loss = self._critic_loss(weights, real, fake.detach())
        weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        for _ in range(self.unrolled_steps):
            loss = self._critic_loss(weights, real, fake)
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {
                name: weight - _INNER_RATE * gradient
                for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
            }
        return critic_loss - self._critic_loss(weights, real, fake)

    def _critic_loss(self, weights: dict[str, Tensor], real: Tensor, fake: Tensor) -> Tensor:
        on_real, on_fake = (functional_call(self.critic, weights, x) for x in (real, fake))
        return softplus(-on_real).mean() + softplus(on_fake).mean()


def unrolled_gan(tiny: bool) -> Recipe:
    samples, width, unrolled_steps = (256, 32, 4) if tiny else (4096, 256, 8)

    def draw_batch() -> Batch:
        angles = torch.randint(_MODES, (samples,)) * (2 * torch.pi / _MODES)
        return (torch.stack([angles.cos(), angles.sin()], 1) + 0.02 * torch.randn(samples, 2),)

    return Recipe(UnrolledGan(width, unrolled_steps), draw_batch, own_loss)
