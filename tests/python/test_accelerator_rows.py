"""Losses by rows on any accelerator. Runs on a GPU, the simulated device and the CUDA stand-in."""

import pytest
import torch
import torch.nn.functional as F
from losses import Head
from support import assert_same_bits
from test_accelerator import BATCH_SCALE, DEVICE, allocated, peak_of

import torch_dtr as dtr


@pytest.mark.filterwarnings("error:.*other bits")
@pytest.mark.parametrize("policy", ["online", "plan"])
@pytest.mark.parametrize("loss", ["causal", "soft-capped", "preference"])
def test_a_loss_takes_under_half_of_its_growth(loss, policy):
    head = Head(loss, torch.bfloat16, DEVICE, tokens=2048, words=256 * BATCH_SCALE)

    def step():
        results = [result.cpu() for result in (head.step()[0], head.model[-1].weight.grad)]
        head.model.zero_grad()
        return results

    want = step()
    limit = allocated() + int(0.45 * (peak_of(step) - allocated()))
    with dtr.budget(limit, policy=policy) as run:
        assert peak_of(lambda: [assert_same_bits(step(), want) for _ in range(5)]) <= limit
    assert run.stats.tiled_ops > 0


@pytest.mark.parametrize("loss", ["causal", "sliced"])
def test_with_split_products_a_loss_takes_less_than_its_logits_and_repeats_its_bits(loss):
    head = Head(loss, torch.bfloat16, DEVICE, tokens=4096, words=256 * BATCH_SCALE)

    def step():
        gradient = head.step()[-1].cpu()
        head.model.zero_grad()
        return gradient

    want, found = step(), []
    limit = allocated() + head.labels.numel() * head.model[-1].out_features * 2
    with dtr.budget(limit, exact=False, max_slowdown=99) as run:
        assert peak_of(lambda: found.extend(step() for _ in range(4))) <= limit
    assert run.stats.split_ops > 0
    assert_same_bits(found, found[:1] * 4)
    assert (found[0].float() - want).norm() <= 2**-7 * want.float().norm()


def test_the_gradient_of_logsigmoid_runs_by_rows_though_its_buffer_may_be_empty():
    torch.manual_seed(0)
    sizes = (2048, 256 * BATCH_SCALE)
    left, right = (torch.randn(rows, 16).to(DEVICE).requires_grad_() for rows in sizes)

    def step():
        loss = F.logsigmoid(left @ right.T * 2).sum(-1).mean()
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, (left, right))]

    want = step()
    limit = allocated() + int(1.7 * 4 * sizes[0] * sizes[1])
    with dtr.budget(limit, max_slowdown=99) as run:
        assert peak_of(lambda: assert_same_bits(step(), want)) <= limit
    assert run.stats.tiled_ops > 0
