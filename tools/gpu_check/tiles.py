"""A loss by rows on a card, at real widths: its bits, and with split products its error."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_dtr as dtr
from harness import memory, recipes, stand_in
from harness.report import Report
from models.workload import digest

_TOKENS, _WIDTH = 8191, 256
_VOCABULARIES = 50257, 128256  # GPT-2's rows are not aligned, and Llama's are.
_SHARE = 0.4
_SPLIT_TOKENS, _SPLIT_WIDTH = 8192, 512
_ROWS_IN_FLOAT64 = 1024  # At a time, so that the true gradients need no large card.


def bits(report: Report) -> None:
    """The head and loss of a language model in bf16, whole and at 40% of that growth."""
    for words in _VOCABULARIES:
        torch.manual_seed(0)
        head = torch.nn.Linear(_WIDTH, words, bias=False).to(recipes.DEVICE, torch.bfloat16)
        want, growth, _ = _step(head, nullcontext())
        limit = torch.cuda.memory_allocated() + int(_SHARE * growth)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            got, reached, stats = _step(head, dtr.budget(limit, strict=False))
        left_whole = sum("other bits" in str(warning.message) for warning in warned)
        report.add(words=words, growth_share=reached / growth, tiled=stats.tiled_ops)
        report.at_most(f"{words} words: operators that failed their check", left_whole, 0, "d")
        report.at_most(f"{words} words: share of the growth", reached / growth, _SHARE)
        if stand_in.IN_USE:
            report.not_measured(f"{words} words: bits", "the stand-in has no values")
        else:
            same = got == want and stats.tiled_ops > 0
            report.check(
                f"{words} words: bits", "identical" if same else "different", "identical", same
            )


def split_products(report: Report) -> None:
    """The same under exact=False, with room for half of the logits."""
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        head = torch.nn.Linear(_SPLIT_WIDTH, _VOCABULARIES[-1]).to(recipes.DEVICE, dtype)
        hidden = torch.randn(_SPLIT_TOKENS, _SPLIT_WIDTH).to(head.weight)
        labels = torch.randint(head.out_features, (_SPLIT_TOKENS,)).to(recipes.DEVICE)
        _compare_split(head, hidden, labels, report)


def _compare_split(head: Any, hidden: torch.Tensor, labels: torch.Tensor, report: Report) -> None:
    def find_gradients(layer: Any, rows: slice = slice(None)) -> list[torch.Tensor]:
        inputs = hidden[rows].to(layer.weight.dtype).detach().requires_grad_()
        logits = layer(inputs)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(wide, labels[rows], reduction="sum") / len(labels)
        return list(torch.autograd.grad(loss, [inputs, layer.weight, layer.bias]))

    def run(scope: Callable[[], Any]) -> tuple[list[torch.Tensor], float, Any]:
        for _ in range(3):
            torch.cuda.synchronize()
            start = stand_in.now_seconds()
            with scope() as opened:
                found = find_gradients(head)
                torch.cuda.synchronize()
                seconds = stand_in.now_seconds() - start
                found = [gradient.cpu() for gradient in found]
        return found, seconds, opened

    name = f"split products in {str(hidden.dtype).removeprefix('torch.')}"
    plain, plain_seconds, _ = run(nullcontext)
    half_of_logits = len(labels) * head.out_features * hidden.itemsize // 2
    limit = torch.cuda.memory_allocated() + 6 * head.weight.numel() + half_of_logits
    (ours, seconds, opened), again = (
        run(partial(dtr.budget, limit, exact=False)) for _ in range(2)
    )
    report.add(
        case=name, plain_seconds=plain_seconds, split_seconds=seconds, split=opened.stats.split_ops
    )
    report.check(f"{name}: calls split", opened.stats.split_ops, "some", opened.stats.split_ops > 0)
    # Four products where plain PyTorch has three.
    report.at_most(f"{name}: time over plain PyTorch's", seconds / plain_seconds, 1.6)
    if stand_in.IN_USE:
        report.not_measured(f"{name}: error", "the stand-in has no values")
        return
    repeats = all(map(torch.equal, ours, again[0]))
    report.check(
        f"{name}: bits of a second run",
        "identical" if repeats else "different",
        "identical",
        repeats,
    )
    precise = copy.deepcopy(head).double()
    true = [torch.zeros_like(gradient, dtype=torch.float64) for gradient in plain]
    for first in range(0, len(labels), _ROWS_IN_FLOAT64):
        rows = slice(first, first + _ROWS_IN_FLOAT64)
        for total, part in zip(
            [true[0][rows], *true[1:]], find_gradients(precise, rows), strict=True
        ):
            total.add_(part.cpu())
    for what, mine, theirs, right in zip(
        ("input", "weight", "bias"), ours, plain, true, strict=True
    ):
        ratio = float((mine - right).norm() / (theirs - right).norm())
        report.at_most(f"{name}: error of the {what}'s gradient over plain PyTorch's", ratio, 2)


def _step(head: torch.nn.Linear, scope: AbstractContextManager[Any]) -> tuple[list[str], int, Any]:
    memory.release_cache()
    torch.manual_seed(0)
    resting = torch.cuda.memory_allocated()
    with scope as run:
        torch.cuda.reset_peak_memory_stats()
        hidden = torch.randn(_TOKENS, _WIDTH).to(head.weight).requires_grad_()
        labels = torch.randint(head.out_features, (_TOKENS,)).to(recipes.DEVICE)
        loss = F.cross_entropy(head(hidden).float(), labels)
        results = [loss, *torch.autograd.grad(loss, [hidden, head.weight])]
        growth = torch.cuda.max_memory_allocated() - resting
    return [digest(result) for result in results], growth, run and run.stats
