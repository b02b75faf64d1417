"""Refusals and warnings name the remedy that would work."""

import re
import threading
import warnings

import pytest
import torch
from offloading import limit_of, make_pair, train
from support import batch, budget, loss_of, network, room_for
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dtr as dtr
from torch_dtr import _notices


@pytest.fixture
def notices(monkeypatch):
    monkeypatch.setattr(_notices, "_given", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "torch_dtr" in str(w.message)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_named_once(reentrant, notices):
    model = network(4)

    def step():
        loss_of(checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant)).backward()

    with budget(None):
        step()
    with budget(room_for(12)):
        loss_of(model(batch())).backward()
    assert notices() == []
    with budget(room_for(99)):
        step()
        step()
    (notice,) = notices()
    assert "gradient_checkpointing=False" in notice


def test_a_head_that_a_chunked_loss_runs_again_is_not_taken_for_checkpointing(notices):
    head, hidden = nn.Linear(16, 512), torch.randn(64, 16, requires_grad=True)
    with budget(room_for(99)):
        for chunk in hidden.chunk(2):
            checkpoint(head, chunk, use_reentrant=False).square().sum().backward()
    assert notices() == []


def test_data_parallel_is_named_once(notices):
    class OnTwoCards(nn.DataParallel):
        def __init__(self, module):
            nn.Module.__init__(self)
            self.module, self.device_ids = module, [0, 1]

        def forward(self, inputs):
            return self.module(inputs)

    with budget(room_for(99)):
        for _ in range(2):
            OnTwoCards(network(2))(batch())
    (notice,) = notices()
    assert "DistributedDataParallel" in notice


def test_a_model_that_is_mostly_weights_is_told_to_offload():
    limit = limit_of(3)
    pair = make_pair()
    with pytest.raises(dtr.BudgetExceeded) as raised, budget(limit):
        train(*pair)
    assert "dtr.offload(optimizer)" in str(raised.value)
    assert "smaller batch" not in str(raised.value)
    suggested = raised.value.explanation.to_dict()["suggested_limit_bytes"]
    del raised
    with budget(suggested) as run:
        train(*pair)
    assert suggested < 1.3 * run.stats.peak_bytes


def test_a_step_that_is_mostly_activations_is_told_to_use_a_smaller_batch():
    model = network(4)
    with pytest.raises(dtr.BudgetExceeded) as raised, budget(room_for(2)):
        loss_of(model(batch())).backward()
    assert "smaller batch" in str(raised.value)
    assert "dtr.offload" not in str(raised.value)


def test_no_limit_is_suggested_that_the_device_has_no_room_for():
    with pytest.raises(dtr.BudgetExceeded, match="No higher limit") as raised, budget("1GiB"):
        torch.empty(1 << 48, dtype=torch.uint8)
    assert raised.value.explanation.to_dict()["suggested_limit_bytes"] is None


def test_freed_weights_are_not_blamed_on_a_pin():
    weight = torch.randn(1024, 1024, requires_grad=True)
    with budget(None) as run:
        hidden = torch.ones(64, 1024) @ weight
        weight.untyped_storage().resize_(0)  # As FSDP1 does.
        torch.ones(1 << 22).add(hidden.sum())
    remedies = " ".join(row["remedy"] or "" for row in run.explain().to_dict()["holdings"])
    assert "FSDP2" in remedies
    assert not re.search("Remove.*pin", remedies)


def test_set_memory_budget_refuses_where_pytorch_would_switch_it_off():
    def begin(*_):
        with pytest.raises(RuntimeError, match="inference_mode or a backward hook"):
            dtr.set_memory_budget(None, device="cpu")

    with torch.inference_mode():
        begin()
    loss = torch.ones(1, requires_grad=True) * 2
    loss.register_hook(begin)
    loss.backward()

    dtr.set_memory_budget(None, device="cpu")
    with torch.inference_mode():
        run = dtr.set_memory_budget(room_for(9), device="cpu")  # Replacing one works.
    loss_of(network()(batch())).backward()
    assert run.stats.recomputed_ops > 0


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_budget_on_meta_casts_no_real_tensor(device):
    real, layer, types = torch.ones(8, 8), nn.Linear(8, 8, device="meta"), []

    def multiply():
        with torch.autocast(device, torch.bfloat16):
            types.append((real @ real).dtype)

    with dtr.budget(None, device="meta"):
        other = threading.Thread(target=multiply)
        other.start()
        other.join()
        multiply()
        with torch.autocast(device, torch.bfloat16):
            result = checkpoint(layer, real.to("meta"), use_reentrant=False)
        result.sum().backward()  # The checkpoint raises if it recomputes in another type.
    assert types == [torch.float32] * 2
    assert result.dtype == torch.bfloat16
