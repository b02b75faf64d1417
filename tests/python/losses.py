"""A language model's head, and the losses that are put on it."""

import torch
import torch.nn.functional as F
from torch import nn


def causal(logits, labels, **options):
    """As Hugging Face's models have it."""
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().flatten(0, 1), shifted.flatten(), **options)


def sliced(logits, labels):
    """The older form, which shifts the logits."""
    shifted = logits[:, :-1].contiguous()
    return F.cross_entropy(shifted.flatten(0, 1), labels[:, 1:].flatten())


def preference(logits, labels):
    chosen = logits[:, :-1].float().log_softmax(-1).gather(-1, labels[:, 1:, None])
    sums = chosen.squeeze(-1).sum(-1)
    return -F.logsigmoid(0.1 * (sums[::2] - sums[1::2])).mean()


def by_logsumexp(logits, labels):
    logits = logits.float()
    return (logits.logsumexp(-1) - logits.gather(-1, labels[..., None]).squeeze(-1)).mean()


def distilled(logits, labels):
    teacher = (logits.detach() * 0.9 / 2).softmax(-1)
    student = (logits / 2).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="none").sum(-1).mean()


LOSSES = {
    "causal": causal,
    "sliced": sliced,
    "smoothed": lambda logits, labels: causal(logits, labels, label_smoothing=0.1),
    "soft-capped": lambda logits, labels: causal((logits / 30).tanh() * 30, labels),
    "preference": preference,
    "logsumexp": by_logsumexp,
    "distilled": distilled,
    "binary": lambda logits, labels: F.logsigmoid(logits.float()).sum(-1).mean(),
    "softplus": lambda logits, labels: F.softplus(logits.float() / 2).mean(-1).mean(),
}


class Head:
    def __init__(self, loss, dtype=torch.float32, device="cpu", tokens=96, words=2048, depth=1):
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(depth))
        ends = nn.Embedding(words, 16), nn.Linear(16, words, bias=False)
        self.model = nn.Sequential(ends[0], *layers, ends[1]).to(device, dtype)
        self.labels = torch.randint(words, (2, tokens)).to(device)
        self.loss = LOSSES[loss]

    def step(self):
        self.model.zero_grad()
        loss = self.loss(self.model(self.labels), self.labels)
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in self.model.parameters())]
