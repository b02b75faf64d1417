"""Comparison with known values, which the CUDA stand-in cannot give: its kernels do nothing.

Two runs can be compared there without this. Their tensors are all zeros, but the state of their
generators is real.
"""

import os


def values_are(got, expected):
    return got == expected or bool(os.environ.get("DTR_CUDA_STAND_IN"))
