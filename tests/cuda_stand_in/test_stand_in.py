"""The stand-in itself, with no budget: what the other tests in this folder rely on."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_stand_in
import pytest
import torch
from cuda_stand_in import count, trace
from torch import nn

MIB, GIB = 1 << 20, 1 << 30


def empty(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def engine_of(convolution, images):
    """Of the last launch: under cudnn.benchmark, trials come first."""
    with trace() as lines:
        convolution(images)
    return [line.split()[2] for line in lines if line.startswith("cudnn convolution")][-1]


def test_the_card_is_shared_with_other_processes():
    cuda_stand_in.set_card(count("used_bytes") + 3 * GIB)
    cuda_stand_in.set_other_processes(GIB)
    assert torch.cuda.mem_get_info() == (2 * GIB, count("card_bytes"))
    with pytest.raises(torch.OutOfMemoryError):
        empty(3 * GIB)
    cuda_stand_in.set_other_processes(4 * GIB)
    assert torch.cuda.mem_get_info()[0] == 0


def test_a_flush_of_the_cache_frees_memory_and_waits():
    used = count("used_bytes")
    empty(GIB)
    assert count("used_bytes") == used + GIB
    frees, waits = count("frees"), count("synchronizations")
    torch.cuda.empty_cache()
    assert (count("used_bytes"), count("frees")) == (used, frees + 1)
    assert count("synchronizations") > waits


def test_a_product_takes_its_modelled_time():
    side = 1 << 16
    matrix = torch.empty(side, side, device="cuda", dtype=torch.bfloat16)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    busy, began = count("busy_nanos"), count("now_nanos")
    start.record()
    with trace() as lines:
        matrix @ matrix
    end.record()
    assert not end.query()
    end.synchronize()

    nanos = 2 * side**3 / 650e3
    assert len(lines) == 1
    assert f"rows={side} columns={side} depth={side}" in lines[0]
    assert count("busy_nanos") - busy == pytest.approx(nanos, rel=1e-3)
    assert count("now_nanos") - began >= start.elapsed_time(end) * 1e6 >= nanos


def test_captured_work_is_traced_but_not_launched():
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph), trace() as captured:
        launches = count("launches")
        ones.add_(1)
        assert count("launches") == launches
    with trace() as replayed:
        graph.replay()
    assert len(captured) == 1
    assert replayed[-1] == "graph stream=0"


def test_a_convolution_with_no_room_for_its_workspace_takes_the_other_engine():
    convolution = nn.Conv2d(64, 64, 1, bias=False).cuda()
    roomy, tight = (torch.empty(images, 64, 128, 128, device="cuda") for images in (63, 64))
    assert engine_of(convolution, roomy) == "engine=0"
    torch.cuda.empty_cache()
    cuda_stand_in.set_card(count("used_bytes") + tight.nbytes + 32 * MIB)
    assert engine_of(convolution, tight) == "engine=1"


@pytest.mark.parametrize("disagree", [False, True])
def test_cudnn_benchmark_can_choose_by_the_thread(disagree):
    cuda_stand_in.set_threads_disagree(disagree)
    # Large enough that no delay of the host outweighs the difference between the engines.
    convolution = nn.Conv2d(1024, 1024, 7, bias=False).cuda()
    images = torch.empty(64 + disagree, 1024, 128, 128, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), ThreadPoolExecutor(1) as other:
        assert engine_of(convolution, images) == "engine=0"
        assert other.submit(engine_of, convolution, images).result() == f"engine={int(disagree)}"


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators_fill_the_card(allocator):
    program = """
import cuda_stand_in, torch
kept = []
try:
    while True:
        kept.append(torch.ones(1 << 28, device="cuda"))
except torch.OutOfMemoryError:
    print(len(kept), torch.cuda.memory_allocated() >> 30, end=" ")
kept.clear()
torch.cuda.empty_cache()
print(cuda_stand_in.count("used_bytes") >> 20)
"""
    settings = {"PYTORCH_ALLOC_CONF": allocator, "DTR_STAND_IN_CARD_MIB": "4096"}
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings)
    assert output.split() == [b"3", b"3", b"520"]


def test_an_unknown_count_is_an_error():
    with pytest.raises(KeyError, match="lunches"):
        count("lunches")


def test_a_torch_without_cuda_is_skipped_with_the_reason(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = None\n")
    done = subprocess.run(
        [Path(__file__).with_name("run"), sys.executable, "-c", "pass"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 77
    assert "not a CUDA build" in done.stderr
