"""Prints, as JSON, what the build needs to know of the installed torch."""

import json
import sys
from pathlib import Path

import torch

package = Path(torch.__file__).parent
# conda keeps the headers and libraries outside the package.
roots = [package, Path(sys.prefix)]
include = next(root / "include" for root in roots if (root / "include/ATen/ATen.h").exists())
library = next(root / "lib" for root in roots if (root / "lib/libtorch_cpu.so").exists())
facts = {
    "version": str(torch.__version__),
    "include_dirs": f"{include};{include / 'torch/csrc/api/include'}",
    "library_dir": str(library),
    "version_file": str(package / "version.py"),
}
print(json.dumps(facts))
