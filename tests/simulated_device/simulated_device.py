"""A pytest plugin that loads the simulated device, and fails any test in which it notes a fault.

Importing it makes "simulated" the process's accelerator for good. CTest runs it:
ctest --test-dir BUILD -R simulated_device --output-on-failure
"""

import atexit
import contextlib
import ctypes
import gc
import os
import types

import pytest
import torch

_library = ctypes.CDLL(os.environ["SIMULATED_DEVICE_LIBRARY"])
_library.simulated_get.restype = _library.simulated_offset.restype = ctypes.c_int64
_library.simulated_take_faults.restype = ctypes.c_char_p


def count(name):
    return _library.simulated_get(name.encode())


def take_faults():
    return _library.simulated_take_faults().decode().splitlines()


@contextlib.contextmanager
def setting(name, value):
    """Sets "capacity", "shows blocks" or "[optional ]workspace of aten::NAME"."""
    before = count(name)
    _library.simulated_set(name.encode(), ctypes.c_int64(value))
    try:
        yield
    finally:
        _library.simulated_set(name.encode(), ctypes.c_int64(before))


@contextlib.contextmanager
def capture():
    """As torch.cuda.graph, except that the kernels also run."""
    torch.accelerator.synchronize()
    with torch.Stream():
        _library.simulated_set_capturing(True)
        try:
            yield
        finally:
            _library.simulated_set_capturing(False)
    torch.accelerator.synchronize()


def _register():
    module = types.ModuleType("simulated")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        manual_seed_all=lambda seed: _library.simulated_seed(ctypes.c_uint64(seed)),
        get_rng_state=lambda device: torch.tensor(_library.simulated_offset(device.index or 0)),
        _is_in_bad_fork=lambda: False,
    )
    torch.utils.rename_privateuse1_backend("simulated")
    torch._register_device_module("simulated", module)


_register()
atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.


@pytest.fixture(autouse=True)
def _no_faults():
    yield
    gc.collect()
    gc.freeze()  # Or each collection would walk all of torch and transformers again.
    assert take_faults() == []
