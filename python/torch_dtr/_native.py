"""Loads the compiled library that fits the installed torch."""

import sys
from pathlib import Path

import torch

_REBUILD = (
    "Build it against this torch, from the checkout or with its git URL in place of the dot:\n"
    "    pip install 'scikit-build-core>=1.2'\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation .\n"
    "To take the source from an index, write this in place of the dot: --no-binary :all: torch-dtr"
)

# The library depends on the layout of torch's classes, and a mismatch can abort while loading. So
# there is one for each torch, in a folder that has its whole version as its name.
_PACKAGE_PATH = sys.modules[__name__.partition(".")[0]].__path__
# An editable install has its Python files in one place, and its builds in another.
_PLACES = [Path(place, "builds") for place in _PACKAGE_PATH]
_BUILDS = next(filter(Path.is_dir, _PLACES), _PLACES[0])
_BUILD = _BUILDS / str(torch.__version__)
if not _BUILD.is_dir():
    _versions = ", ".join(sorted(folder.name for folder in _BUILDS.glob("*")))
    raise ImportError(
        f"torch_dtr was built against torch {_versions}, "
        f"but torch {torch.__version__} is installed. You can install a torch of that list.\n"
        f"{_REBUILD}"
    )
_PACKAGE_PATH.insert(0, str(_BUILD))
try:
    from . import _C
except ImportError as error:
    raise ImportError(
        f"torch_dtr's library does not load with this build of torch {_BUILD.name} ({error}). "
        f"Builds of one version can differ, as pip's and conda's do. {_REBUILD}"
    ) from error

BudgetExceeded = _C.BudgetExceeded
Stats = _C.Stats

#: For CMAKE_PREFIX_PATH, so that find_package(dtr) finds the installed library.
cmake_prefix_path = str(_BUILD)

__all__ = ["_C", "BudgetExceeded", "Stats", "cmake_prefix_path"]
