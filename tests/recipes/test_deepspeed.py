"""ZeRO-2 and ZeRO-3 on two ranks. Run as a script, this file is one of them."""

import deepspeed
import pytest
from limited_training import plain_growth, run_limited, run_plain
from ranks import run_rank, torchrun
from torch.distributed.distributed_c10d import _world

from examples import deepspeed_zero

STAGES, SHARE = (2, 3), 0.6


def collectives_so_far():
    """DeepSpeed makes groups of its own, beside the default one."""
    return sum(group._get_sequence_number_for_group() for group in _world.pg_map)


def compare(stage):
    collectives = []

    def prepare():
        engine = deepspeed_zero.make_engine(stage)

        def train():
            before = collectives_so_far()
            losses = deepspeed_zero.train(engine, steps=3)
            collectives.append(collectives_so_far() - before)
            with deepspeed.zero.GatheredParameters(list(engine.parameters())):
                return [*losses, *(weight.detach().clone() for weight in engine.parameters())]

        return train

    plain_bits, plain_bytes = run_plain(prepare), plain_growth(prepare)
    bits, stats, added_bytes = run_limited(prepare, int(SHARE * plain_bytes))
    return {
        "bits": [bits, plain_bits],
        "collectives": [collectives[-1], collectives[0]],
        "share": added_bytes / plain_bytes,
        "recomputed_ops": stats.recomputed_ops,
    }


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return torchrun(__file__, "zero", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("stage", STAGES)
def test_zero(reports, stage):
    for report in reports:
        result = report[str(stage)]
        bits, plain_bits = result["bits"]
        collectives, plain_collectives = result["collectives"]
        assert bits == plain_bits
        assert collectives == plain_collectives > 0
        assert result["recomputed_ops"] > 0
        assert result["share"] <= SHARE


if __name__ == "__main__":
    run_rank(lambda *_: {stage: compare(stage) for stage in STAGES})
