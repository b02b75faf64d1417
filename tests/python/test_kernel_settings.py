"""Fails when PyTorch gains a process-wide setting, until someone has decided about replays."""

import re
from pathlib import Path

import torch

KERNEL_STATE = next((Path(__file__).parents[2] / "src").rglob("kernel_state.cpp"))

NEED_NOT_BE_RESTORED = {
    # They choose an attention back end above our dispatch key, so the record has the choice.
    "setAllowFP16BF16ReductionMathSDP",
    "setSDPPriorityOrder",
    "setSDPUseCuDNN",
    "setSDPUseFA3",
    "setSDPUseFA4",
    "setSDPUseFlash",
    "setSDPUseMath",
    "setSDPUseMemEfficient",
    "setSDPUseOverrideable",
    # Older ways to call setFloat32Precision.
    "setAllowTF32CuBLAS",
    "setAllowTF32CuDNN",
    "setFloat32MatmulPrecision",
    # A replay finds its engine in the cache, and does not search.
    "setBenchmarkLimitCuDNN",
    # Quantized and sparse operators are not recorded.
    "setCheckSparseTensorInvariants",
    "setQEngine",
    "setReleaseWeightsWhenPrepacking",
    # No kernel's result depends on these.
    "setDefaultMobileCPUAllocator",
    "setDisplayVmapFallbackWarnings",
    "setOverrideStaleCaptureStream",
    "setWarnOnAccumulateGradStreamMismatch",
}


def test_a_replay_restores_every_setting_that_can_change_a_result():
    header = (Path(torch.__file__).parent / "include/ATen/Context.h").read_text()
    setters = set(re.findall(r"\b(?:void|bool) (_?set[A-Z]\w+)\(", header))
    restored = set(re.findall(r"\w+", KERNEL_STATE.read_text()))
    assert "setBenchmarkCuDNN" in setters
    assert setters - restored - NEED_NOT_BE_RESTORED == set()
