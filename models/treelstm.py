"""A binary TreeLSTM (Tai et al., 2015). Each batch has its own random tree."""

import torch
from torch import Tensor, nn

from models.workload import Batch, Recipe, own_loss

_CLASSES = 5

# The index of a leaf, or two subtrees.
Tree = int | tuple["Tree", "Tree"]


def random_tree(first: int, end: int) -> Tree:
    """A random bracketing of the leaves from `first` up to `end`."""
    if end - first == 1:
        return first
    middle = int(torch.randint(first + 1, end, ()))
    return random_tree(first, middle), random_tree(middle, end)


class TreeLstm(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.leaf = nn.Linear(features, 3 * width)
        self.branch = nn.Linear(2 * width, 5 * width)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, tree: Tree, leaves: Tensor, labels: Tensor) -> Tensor:
        h, _ = self._encode(tree, leaves)
        return nn.functional.cross_entropy(self.head(h), labels)

    def _encode(self, tree: Tree, leaves: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(tree, int):
            admit, emit, update = self.leaf(leaves[tree]).chunk(3, dim=1)
            c = admit.sigmoid() * update.tanh()
        else:
            (left_h, left_c), (right_h, right_c) = (self._encode(child, leaves) for child in tree)
            gates = self.branch(torch.cat([left_h, right_h], dim=1))
            admit, emit, update, keep_left, keep_right = gates.chunk(5, dim=1)
            c = admit.sigmoid() * update.tanh()
            c = c + keep_left.sigmoid() * left_c + keep_right.sigmoid() * right_c
        return emit.sigmoid() * c.tanh(), c


def treelstm(tiny: bool) -> Recipe:
    leaves, sentences, features, width = (24, 32, 16, 64) if tiny else (128, 192, 64, 256)

    def draw_batch() -> Batch:
        words = torch.randn(leaves, sentences, features)
        return random_tree(0, leaves), words, torch.randint(_CLASSES, (sentences,))

    return Recipe(TreeLstm(features, width), draw_batch, own_loss)
