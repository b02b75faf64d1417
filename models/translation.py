"""An encoder-decoder torch.nn.Transformer, with dropout."""

import torch
from torch import Tensor, nn

from models.workload import Batch, Recipe, own_loss


class Translator(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.transformer = nn.Transformer(width, 4, layers, layers, 4 * width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        prefix = target[:, :-1]
        mask = nn.Transformer.generate_square_subsequent_mask(
            prefix.size(1), prefix.device, self.positions.dtype
        )
        decoded = self.transformer(self._embed(source), self._embed(prefix), tgt_mask=mask)
        return nn.functional.cross_entropy(self.head(decoded).mT, target[:, 1:])

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) + self.positions[: tokens.size(1)]


def transformer(tiny: bool) -> Recipe:
    sentences, length, width, layers = (8, 32, 32, 2) if tiny else (12, 128, 256, 3)
    vocabulary = 4 * width

    def draw_batch() -> Batch:
        return tuple(torch.randint(vocabulary, (2, sentences, length)))

    model = Translator(vocabulary, length, width, layers)
    blocks = [*model.transformer.encoder.layers, *model.transformer.decoder.layers]
    return Recipe(model, draw_batch, own_loss, blocks=blocks)
