"""Recomputation inside FSDP2's own gathers, on two ranks."""

import pytest
import torch
from ranks import torchrun

if not torch.distributed.is_available():
    pytest.skip("needs gloo", allow_module_level=True)

from fsdp_worker import PROGRAMS, TOKENS


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return torchrun("fsdp_worker.py", "fsdp", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_bits_and_collectives_with_everything_evicted(reports, name):
    for report in reports:
        found = report["programs"][name]
        assert found["ours"] == found["plain"]
        assert found["recomputed_ops"] > 0


@pytest.mark.parametrize("tokens", TOKENS)
def test_from_the_plain_peak_down_to_checkpoints(reports, tokens):
    for report in reports:
        plain, unlimited, limited = report["peaks"][str(tokens)].values()
        assert unlimited["bits"] == limited["bits"] == plain["bits"]
        assert unlimited["growth"] <= plain["growth"]
        assert limited["growth"] <= limited["limit"]
        assert limited["recomputed"] > 0


def test_weights_that_change_before_backward_never_give_other_bits(reports):
    for report in reports:
        plain, with_room, evicted = report["changed"]
        assert with_room == plain
        assert "have changed since the forward pass" in evicted
