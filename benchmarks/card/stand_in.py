"""The stand-in for the CUDA libraries, which takes a GPU's place. It has a clock but no values."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

IN_USE = bool(os.environ.get("DTR_CUDA_STAND_IN"))
TIME = "modelled time" if IN_USE else "time"
CAVEAT = (
    "This is the CUDA stand-in, not a GPU. PyTorch's allocator and the rest of its host code are "
    "real,\nbut kernels do nothing: values are not checked, and times are modelled."
)

_RUN = Path(__file__).parents[2] / "tests/cuda_stand_in/run"


def now_seconds() -> float:
    """The clock to time steps by: the modelled one on the stand-in, and else the real one."""
    if IN_USE:
        return importlib.import_module("cuda_stand_in").count("now_nanos") / 1e9
    return time.perf_counter()


def why_unavailable() -> str | None:
    """Builds the stand-in if need be."""
    done = subprocess.run(
        [_RUN, sys.executable, "-c", "pass"], stderr=subprocess.PIPE, text=True, check=False
    )
    return (done.stderr.strip() or f"{_RUN} failed.") if done.returncode else None


def restart(card_bytes: int) -> NoReturn:
    """Runs this process's command again, on the stand-in."""
    environment = {**os.environ, "DTR_STAND_IN_CARD_MIB": str(card_bytes >> 20)}
    os.execve(_RUN, [str(_RUN), sys.executable, *sys.orig_argv[1:]], environment)
