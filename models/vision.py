"""Image classifiers from torchvision."""

from collections.abc import Sequence

import torch
from torch import nn
from torchvision import models as zoo
from torchvision.models.densenet import _DenseLayer, _Transition
from torchvision.models.googlenet import Inception
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

from models.workload import Batch, Recipe, sgd

_CLASSES = 1000


def resnet50(tiny: bool) -> Recipe:
    if tiny:
        model = zoo.ResNet(Bottleneck, [2, 2, 1, 1], num_classes=10, width_per_group=8)
        return _classifier(model, images=8, side=96, classes=10, block_types=[Bottleneck])
    return _classifier(zoo.resnet50(), images=8, side=224, block_types=[Bottleneck])


def densenet121(tiny: bool) -> Recipe:
    blocks = [_DenseLayer, _Transition]
    if tiny:
        model = zoo.DenseNet(8, (4, 4, 4), num_init_features=16, num_classes=10)
        return _classifier(model, images=4, side=64, classes=10, block_types=blocks)
    return _classifier(zoo.densenet121(), images=4, side=224, block_types=blocks)


def inception(tiny: bool) -> Recipe:
    model = zoo.GoogLeNet(aux_logits=False, init_weights=False)
    return _classifier(model, images=8, side=96 if tiny else 224, block_types=[Inception])


def mobilenet(tiny: bool) -> Recipe:
    model = zoo.MobileNetV2(10, width_mult=0.25) if tiny else zoo.MobileNetV2()
    side, classes = (64, 10) if tiny else (224, _CLASSES)
    return _classifier(model, 6, side, classes, block_types=[InvertedResidual])


def _classifier(
    model: nn.Module,
    images: int,
    side: int,
    classes: int = _CLASSES,
    block_types: Sequence[type] = (),
) -> Recipe:
    def draw_batch() -> Batch:
        return torch.randn(images, 3, side, side), torch.randint(classes, (images,))

    blocks = [module for module in model.modules() if type(module) in block_types]
    return Recipe(model, draw_batch, optimizer=sgd, blocks=blocks)
