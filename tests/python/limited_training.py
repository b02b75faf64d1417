"""Compares a training run under a strict limit with the same run in plain PyTorch."""

import gc
import hashlib

import torch

import torch_dtr as dtr


def fingerprint(tensors):
    """Stands for the tensors' bits and the generator's state, and holds no tensor memory."""
    digests = []
    for tensor in (*tensors, torch.get_rng_state()):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        data = local.detach().flatten().clone().view(torch.uint8).numpy()
        digests.append(hashlib.sha256(data).hexdigest())
    return digests


def model_state(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [*model.state_dict().values(), *gradients]


def run_plain(prepare):
    """`prepare()` builds everything, and gives a function that trains and returns tensors."""
    torch.manual_seed(0)
    return fingerprint(prepare()())


def run_limited(prepare, room, **options):
    """Gives the fingerprint, the statistics, and the peak's growth over what was there before."""
    torch.manual_seed(0)
    train = prepare()
    gc.collect()
    before = dtr.memory_allocated("cpu")
    with dtr.budget(None if room is None else before + room, device="cpu", **options) as run:
        tensors = train()
    return fingerprint(tensors), run.stats, run.stats.peak_bytes - before


def plain_growth(prepare):
    """With no result large enough to track, a budget only counts bytes."""
    return run_limited(prepare, None, min_bytes=2**40)[2]


def assert_exact_under_limit(prepare, share=0.6, **options):
    expected = run_plain(prepare)
    room = int(share * plain_growth(prepare))
    limited, stats, _ = run_limited(prepare, room, strict=True, **options)
    assert limited == expected
    assert stats.recomputed_ops > 0
    assert stats.peak_bytes <= stats.limit_bytes
    return stats
