import gc
import os

import pytest
import torch

import torch_dtr as dtr
from torch_dtr import testing

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes would look for kernels to download.
# Triton reads this when it is imported. Without a GPU only its interpreter gives values.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def quick_compiler():
    """A fresh Dynamo, and Inductor without the work that pays only for long runs."""
    from torch._inductor import config

    torch.compiler.reset()
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield
    torch.compiler.reset()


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
