"""Makes kernels that bypass PyTorch's dispatcher replayable; see Note [Foreign kernels]."""

from . import inductor, triton_launch
from .imports import after_import


def install() -> None:
    """Each hook waits until the program itself imports the module that it changes."""
    after_import("torch._inductor.output_code", inductor.hook_compiled_graphs)
    after_import("triton.runtime.jit", triton_launch.hook_compiled_kernels)
    after_import("triton.runtime.interpreter", triton_launch.hook_interpreted_kernels)
    after_import("triton.runtime.autotuner", triton_launch.hook_autotuner)
