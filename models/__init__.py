"""Training workloads by name. None of them knows about torch_dtr."""

from models.registry import BENCHMARKS, NAMES, SIZES, build
from models.workload import Workload

__all__ = ["BENCHMARKS", "NAMES", "SIZES", "Workload", "build"]
