"""Loads the compiled library, after checking that it fits the installed torch."""

from pathlib import Path

import torch

from ._build_info import TORCH_VERSION

_REBUILD = (
    "Rebuild it against this torch, from the checkout or with its git URL in place of the dot:\n"
    "    pip install 'scikit-build-core>=1.2'\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation ."
)

# The library depends on the layout of torch's classes, and a mismatch can abort while loading.
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"torch_dtr was built against torch {TORCH_VERSION}, "
        f"but torch {torch.__version__} is installed. {_REBUILD}"
    )
try:
    from . import _C
except ImportError as error:
    raise ImportError(
        f"torch_dtr's library does not load with this build of torch {TORCH_VERSION} ({error}). "
        f"Builds of one version can differ, as pip's and conda's do. {_REBUILD}"
    ) from error

BudgetExceeded = _C.BudgetExceeded
Stats = _C.Stats

#: For CMAKE_PREFIX_PATH, so that find_package(dtr) finds the installed library.
cmake_prefix_path = str(Path(__file__).parent)

__all__ = ["_C", "BudgetExceeded", "Stats", "cmake_prefix_path"]
