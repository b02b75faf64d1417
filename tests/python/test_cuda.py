"""What only CUDA has. DTR_REQUIRE_CUDA=1 makes the lack of a GPU an error."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_dtr as dtr
from models.workload import digest
from torch_dtr.testing import evict_all, evict_everything

if not torch.cuda.is_available():
    assert not os.environ.get("DTR_REQUIRE_CUDA"), "DTR_REQUIRE_CUDA is set, but there is no GPU"
    pytest.skip("needs CUDA", allow_module_level=True)


def assert_same_bits(work):
    """Compares what `work` returns, and the generator afterwards."""

    def run_in(scope):
        torch.manual_seed(0)
        with scope as run:
            hashes = [digest(tensor) for tensor in work()]
        return [*hashes, digest(torch.cuda.get_rng_state())], run

    reference, _ = run_in(contextlib.nullcontext())
    got, run = run_in(evict_everything())
    assert got == reference
    assert run.stats.recomputed_ops > 0


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention(backend, dropout):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs bf16 attention")

    def work():
        # One block of keys, so that backward's atomic sums have a single term.
        query = torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            result = F.scaled_dot_product_attention(query, query * 2, query + 1, dropout_p=dropout)
        result.square().sum().backward()
        return result, query.grad

    assert_same_bits(work)


def test_replayed_dropout_leaves_the_dropout_of_a_cudnn_rnn_alone():
    def work():
        rnn = nn.LSTM(32, 32, num_layers=2, dropout=0.5).cuda()
        for _ in range(3):
            output, _ = rnn(F.dropout(torch.randn(16, 8, 32, device="cuda")))
            output.square().sum().backward()
        return output, rnn.weight_ih_l0.grad

    assert_same_bits(work)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cudnn_convolution_and_batch_norm_under_autocast(layout):
    def work():
        model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        model.to("cuda", memory_format=layout)
        images = torch.randn(4, 8, 32, 32, device="cuda").contiguous(memory_format=layout)
        with torch.autocast("cuda"):
            model(images).square().mean().backward()
        return model[0].weight.grad, *model.buffers()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_same_bits(work)


def test_a_replay_keeps_the_precision_of_the_first_run():
    matrix = torch.randn(256, 256, device="cuda")
    before = torch.backends.cuda.matmul.fp32_precision
    with dtr.budget(None):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            product, reference = matrix @ matrix, digest(matrix @ matrix)
        finally:
            torch.backends.cuda.matmul.fp32_precision = before
        assert dtr.evict(product)
        assert digest(product) == reference


def test_a_step_never_waits_for_the_device():
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Tanh()).cuda()
    batch = torch.randn(512, 256, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with evict_everything() as run:
            model(batch).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.stats.recomputed_ops > 0


def test_a_graph_is_captured_and_launched_inside_a_budget():
    graph = torch.cuda.CUDAGraph()
    with dtr.budget(None):
        static = torch.zeros(4096, device="cuda") + 1
        with torch.cuda.graph(graph):
            output = F.dropout(static * 2, 0.5).max() + static
            assert evict_all() == 0
        results = []
        for value in (1, 2):
            static.fill_(value)
            graph.replay()
            results.append(output.clone())
            evict_all()
    assert [result[0].item() for result in results] == [5, 10]


def test_a_failed_allocation_is_retried():
    source = torch.ones(16 << 20, device="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 4 * source.nbytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with dtr.budget(None) as run:
            results = [source + i for i in range(32)]
            assert [result[0].item() for result in results] == list(range(1, 33))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.stats.retries > 0


def test_auto_takes_most_of_what_is_free():
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with dtr.budget("auto") as run:
        assert 0.8 * free < run.stats.limit_bytes < total
