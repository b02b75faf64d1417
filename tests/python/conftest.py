import gc

import pytest
import torch

import torch_dtr as dtr
from torch_dtr import testing


@pytest.fixture(autouse=True)
def _nothing_outlives_a_test():
    threads = torch.get_num_threads()
    yield
    dtr.unset_memory_budget()
    torch.set_num_threads(threads)
    if testing.history_size():
        gc.collect()
