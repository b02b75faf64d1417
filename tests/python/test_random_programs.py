"""Random programs of views, writes, releases and budgets give plain PyTorch's bits.

DTR_TEST_SEEDS=5000 runs more of them.
"""

import gc
import os

import pytest
from random_programs import BudgetMachine, settled_memory, write_program

from benchmarks.operators.snapshots import first_difference
from torch_dtr.testing import history_size

SEEDS = int(os.environ.get("DTR_TEST_SEEDS", "500"))
BATCH = 25


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def check_program(seed):
    """Returns how many operators were recomputed."""
    lines, expected = write_program(seed)
    listing = "\n".join([f"\n# Seed {seed}", *lines])
    baseline = settled_memory(), history_size()
    machine = BudgetMachine()
    for line in lines:
        machine.execute(line)
    for (line, plain), (_, ours) in zip(expected, machine.finish(), strict=True):
        if difference := first_difference(plain, ours):
            pytest.fail(f"{line}: {difference}{listing}")
    assert (settled_memory(), history_size()) == baseline, listing
    return machine.recomputed_ops()


@pytest.mark.parametrize("first_seed", range(0, SEEDS, BATCH))
def test_programs_give_the_same_bits_and_leave_nothing_behind(first_seed):
    counts = [check_program(seed) for seed in range(first_seed, first_seed + BATCH)]
    # A few programs end their budget, or pin everything, before anything is evicted.
    assert sum(count > 0 for count in counts) > BATCH // 2
