"""All that importing the package does to Python's side of the process.

A library that the program has not imported is not imported here either. Its adapter waits.
"""

import atexit
import sys

from ._adapters import dynamo, fsdp, inductor, optimizers, releases, storages, triton
from ._explanation import give_refusals_explanations
from ._native import _C


def install() -> None:
    for adapter in (storages, optimizers, dynamo, inductor, triton, fsdp, releases):
        adapter.install()
    give_refusals_explanations()
    atexit.register(_C.wait_for_autograd_threads)
    atexit.register(_C.finish_input_checks)
    atexit.register(_note_uncaught_exception)


def _note_uncaught_exception() -> None:
    """For the log of a budget that is never unset."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _C.note_failure(None)
