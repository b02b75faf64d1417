"""A DeepSpeech 2 style recognizer: convolutions, packed bidirectional LSTMs and CTC loss."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from models.workload import Batch, Recipe, own_loss, sgd

_SYMBOLS = 29  # The blank, 26 letters, space and apostrophe.


class DeepSpeech(nn.Module):
    def __init__(self, bands: int, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, channels, 5, stride=2, padding=2),
            nn.BatchNorm2d(channels),
            nn.Hardtanh(0, 20, inplace=True),
            nn.Conv2d(channels, channels, 5, stride=(2, 1), padding=2),
            nn.BatchNorm2d(channels),
            nn.Hardtanh(0, 20, inplace=True),
        )
        self.lstm = nn.LSTM(channels * bands // 4, width, layers, bidirectional=True)
        self.head = nn.Linear(2 * width, _SYMBOLS)

    def forward(self, spectrograms: Tensor, frames: list[int], transcripts: Tensor) -> Tensor:
        features = self.convolutions(spectrograms).flatten(1, 2).permute(2, 0, 1)
        lengths = (torch.tensor(frames) + 1) // 2
        packed, _ = self.lstm(pack_padded_sequence(features, lengths, enforce_sorted=False))
        outputs, _ = nn.utils.rnn.pad_packed_sequence(packed)
        log_probabilities = self.head(outputs).float().log_softmax(-1)
        return nn.functional.ctc_loss(log_probabilities, transcripts, lengths, lengths // 4)


def deepspeech(tiny: bool) -> Recipe:
    clips, frames, bands = (32, 32, 16) if tiny else (32, 200, 80)
    channels, width, layers = (8, 32, 2) if tiny else (16, 192, 3)

    def draw_batch() -> Batch:
        lengths = torch.randint(3 * frames // 4, frames + 1, (clips,)).tolist()
        transcripts = torch.randint(1, _SYMBOLS, (clips, frames // 8))
        return torch.randn(clips, 1, bands, frames), lengths, transcripts

    return Recipe(DeepSpeech(bands, channels, width, layers), draw_batch, own_loss, sgd)
