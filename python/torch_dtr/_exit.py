"""Lets autograd's threads finish before the interpreter does.

A GPU's autograd thread cleans up after backward() has returned, and needs the GIL for that. If the
interpreter is exiting by then, the process aborts. That is so in plain PyTorch too, but a program
would blame its budget.
"""

import atexit
import time

import torch

_PAUSE_SECONDS = 0.02


def _release_the_gil() -> None:
    if torch.cuda.is_initialized():
        time.sleep(_PAUSE_SECONDS)


def install() -> None:
    atexit.register(_release_the_gil)
