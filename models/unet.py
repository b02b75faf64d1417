"""U-Net for segmentation, whose skip connections keep early results alive."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from models.workload import Batch, Recipe, sgd


def _double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        self.stem = _double_convolution(3, widths[0])
        self.down = nn.ModuleList(_double_convolution(*pair) for pair in pairwise(widths))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(_double_convolution(2 * width, width) for _, width in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.head(x)


def unet(tiny: bool) -> Recipe:
    images, side, width, classes = (2, 48, 8, 3) if tiny else (4, 192, 32, 3)

    def draw_batch() -> Batch:
        return torch.randn(images, 3, side, side), torch.randint(classes, (images, side, side))

    model = UNet([width << level for level in range(4)], classes)
    return Recipe(model, draw_batch, optimizer=sgd, blocks=[model.stem, *model.down, *model.up])
