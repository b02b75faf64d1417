"""The recipes whose libraries are in requirements-dev.txt. tests/recipes has the others.

Run as a script, this file is one rank of the distributed jobs.
"""

import contextlib
import gc
import warnings

import pytest
import torch
from limited_training import (
    assert_exact_under_limit,
    model_state,
    plain_growth,
    run_limited,
    run_plain,
)
from ranks import counting_collectives, run_rank, torchrun
from support import assert_same_bits, budget
from torch.nn.utils import parameters_to_vector

import torch_dtr as dtr
from examples import pipeline, tensor_parallel

CPU = torch.device("cpu")
LENGTH = 1024
RECOMPUTING_SHARE, OFFLOADING_SHARE, PIPELINE_SHARE = 0.6, 0.33, 0.6


def comparer(prepare):
    """Gives a function that trains in a share of what plain PyTorch's training adds."""
    plain_bits, plain_collectives = counting_collectives(run_plain, prepare)
    plain_bytes = plain_growth(prepare)

    def compare(share, **options):
        (bits, stats, added_bytes), collectives = counting_collectives(
            run_limited, prepare, int(share * plain_bytes), **options
        )
        return {
            "bits": [bits, plain_bits],
            "collectives": [collectives, plain_collectives],
            "share": added_bytes / plain_bytes,
            "recomputed_ops": stats.recomputed_ops,
            "offloaded_bytes": stats.offloaded_bytes,
        }

    return compare


def report_tensor_parallel(folder):
    def prepare():
        model = tensor_parallel.make_model(CPU)
        return lambda: [*tensor_parallel.train(model, CPU, steps=2), *model_state(model)]

    compare = comparer(prepare)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_dtr: .* nothing is left to evict")
        too_low = compare(OFFLOADING_SHARE, strict=False)
    return {
        "too low": too_low,
        "recomputing": compare(RECOMPUTING_SHARE),
        "offloading": compare(OFFLOADING_SHARE, offload=folder),
    }


def report_pipeline(schedule):
    def prepare():
        layers = pipeline.make_layers(CPU)
        return lambda: [*pipeline.train(layers, CPU, schedule, steps=2), *model_state(layers)]

    return comparer(prepare)(PIPELINE_SHARE)


def report(_, folder):
    pipelines = {schedule: report_pipeline(schedule) for schedule in pipeline.SCHEDULES}
    return report_tensor_parallel(folder) | pipelines


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return torchrun(__file__, "recipes", tmp_path_factory.mktemp("ranks"))


def assert_same_training(result, share):
    bits, plain_bits = result["bits"]
    collectives, plain_collectives = result["collectives"]
    assert bits == plain_bits
    assert collectives == plain_collectives > 0
    assert result["recomputed_ops"] > 0
    assert result["share"] <= share


def test_tensor_and_sequence_parallelism(reports):
    for report in reports:
        assert_same_training(report["recomputing"], RECOMPUTING_SHARE)


def test_offloading_takes_tensor_parallelism_lower_than_recomputing_can(reports):
    for report in reports:
        assert_same_training(report["offloading"], OFFLOADING_SHARE)
        assert report["offloading"]["offloaded_bytes"] > 0
        assert report["too low"]["share"] > OFFLOADING_SHARE


@pytest.mark.parametrize("schedule", pipeline.SCHEDULES)
def test_pipeline(reports, schedule):
    for report in reports:
        assert_same_training(report[schedule], PIPELINE_SHARE)


@pytest.fixture(scope="module")
def long_sequence():
    from examples import long_sequence  # The ranks are spared the import of Transformers.

    return long_sequence


def test_a_long_sequence_keeps_its_bits_by_default(long_sequence):
    def prepare():
        model = long_sequence.make_model(LENGTH)
        tokens = torch.randint(long_sequence.VOCABULARY, (1, LENGTH))
        return lambda: [*long_sequence.train(model, tokens, steps=2), *model_state(model)]

    assert assert_exact_under_limit(prepare, share=0.5).split_ops == 0


def test_an_inexact_long_sequence_needs_less_than_its_logits_and_repeats_itself(long_sequence):
    def train(scope):
        torch.manual_seed(0)
        model = long_sequence.make_model(LENGTH)
        tokens = torch.randint(long_sequence.VOCABULARY, (1, LENGTH))
        start = parameters_to_vector(model.parameters()).detach()
        with scope() as run:
            losses = long_sequence.train(model, tokens, steps=2)
        update = parameters_to_vector(model.parameters()).detach() - start
        # What a budget does not allocate takes none of its room, so each run has the same.
        return [torch.from_numpy(t.numpy().copy()) for t in (torch.stack(losses), update)], run

    def inexact():
        """Gradients and AdamW's state must fit this room too."""
        gc.collect()
        logits_bytes = LENGTH * long_sequence.VOCABULARY * 4
        return budget(dtr.memory_allocated("cpu") + logits_bytes * 7 // 8, exact=False)

    (plain_losses, plain_update), _ = train(contextlib.nullcontext)
    (losses, update), run = train(inexact)
    assert run.stats.split_ops > 0
    assert run.stats.recomputed_ops > 0
    assert run.stats.peak_bytes <= run.stats.limit_bytes
    torch.testing.assert_close(losses, plain_losses)
    assert (update - plain_update).norm() < 1e-4 * plain_update.norm()
    assert_same_bits(train(inexact)[0], [losses, update])


if __name__ == "__main__":
    run_rank(report)
