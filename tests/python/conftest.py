import gc

import pytest
import torch

import torch_dtr as dtr
from torch_dtr import testing


@pytest.fixture(autouse=True)
def _nothing_outlives_a_test():
    # Not always 0: the traceback of a test that has failed holds its tensors.
    threads, history = torch.get_num_threads(), testing.history_size()
    yield
    dtr.unset_memory_budget()
    torch.set_num_threads(threads)
    if testing.history_size() > history:
        gc.collect()
    assert testing.history_size() <= history, "a checkpoint tensor or its history is still alive"
    assert not dtr.is_checkpoint(torch.ones(4096).sin()), "a budget is still open"
