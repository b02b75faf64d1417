"""Logs from the meta device, against arithmetic and against a real run."""

import gc
import json
import sys

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torch_dtr as dtr
from examples import plan_llama_7b as planning

PARAMETERS = 6_738_415_616
A100_FLOPS_PER_NS = 312e3 * 0.65


def read_records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture(scope="module")
def llama_7b(tmp_path_factory):
    """The log of 8 x 2048 tokens."""
    log = tmp_path_factory.mktemp("meta") / "llama.log"
    gc.collect()
    planning.record(planning.make_step(planning.llama_7b(), 8, 2048), "a100-80gb", log)
    return log


def test_log_begins_with_the_weights_and_both_moments(llama_7b):
    start = next(r for r in read_records(llama_7b) if r["INSTRUCTION"] == "MEMORY")
    assert int(start["MEMORY"]) == pytest.approx(3 * 2 * PARAMETERS, rel=0.001)


def test_matrix_products_cost_six_flops_a_parameter_and_token(llama_7b):
    nanos = sum(int(r["TIME"]) for r in read_records(llama_7b) if r.get("NAME") == "aten::mm")
    multiplied = PARAMETERS - 32000 * 4096  # The embedding is only looked up.
    assert nanos * A100_FLOPS_PER_NS == pytest.approx(6 * multiplied * 8 * 2048, rel=0.01)


def test_step_fits_in_80_gib_only_by_recomputing(llama_7b):
    result = planning.simulate(llama_7b, planning.memory_of("a100-80gb"))
    assert (result["status"], result["cost_profile"]) == ("ok", "a100-80gb")
    assert result["peak_bytes"] <= 80 * 2**30 < result["unlimited_peak_bytes"]
    assert 1 < result["slowdown"] < 4 / 3  # Less than a second forward pass.


def test_weights_gradients_and_moments_do_not_fit_in_40_gib(llama_7b):
    result = planning.simulate(llama_7b, planning.memory_of("a100-40gb"))
    assert planning.verdict(result).startswith("does not fit")


def small_llama():
    return LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=4,
        num_attention_heads=4,
    )


def peak_of_second_step(device, log):
    gc.collect()
    before = dtr.memory_allocated(device)
    step = planning.make_step(small_llama(), 2, 256, device)
    for _ in range(2):
        with dtr.budget(None, device=device, log=log) as run:
            step()
    assert planning.simulate(log, None)["peak_bytes"] == run.stats.peak_bytes
    return run.stats.peak_bytes - before


def test_meta_peak_is_close_to_the_real_one(tmp_path):
    torch.manual_seed(0)
    meta, real = (peak_of_second_step(device, tmp_path / device) for device in ("meta", "cpu"))
    assert meta == pytest.approx(real, rel=0.05)


def test_command_labels_its_answer_as_an_estimate(monkeypatch, capsys):
    monkeypatch.setattr(planning, "llama_7b", small_llama)
    monkeypatch.setattr(sys, "argv", ["plan", "--batch=1", "--profile=h100-80gb"])
    planning.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Estimate for h100-80gb")
    assert lines[-1] == "In 80.0 GiB: fits with no recomputation"


def test_a_model_runs_unedited_with_a_mask_autocast_and_fused_adamw():
    initialize = torch.autocast.__init__
    with torch.device("meta"):
        model, tokens = LlamaForCausalLM(small_llama()), torch.zeros(1, 4096, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    before = dtr.memory_allocated("meta")
    with dtr.budget(None, device="meta") as run:
        with torch.autocast("cuda", torch.bfloat16):
            output = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
        output.loss.backward()
        optimizer.step()
        assert (output.logits.dtype, type(output.loss.item())) == (torch.bfloat16, float)
    one_layers_scores = 4 * 4096 * 4096 * 2
    assert run.stats.peak_bytes - before < 2 * one_layers_scores
    assert torch.autocast.__init__ is initialize
    assert torch._C._len_torch_function_stack() == 0


def growth_on_meta(run_step):
    before = dtr.memory_allocated("meta")
    with dtr.budget(None, device="meta") as run:
        run_step()
    return run.stats.peak_bytes - before


def test_torchs_own_transformer_counts_attention_as_a_gpu_would():
    with torch.device("meta"):
        layer = torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
        x = torch.empty(1, 4096, 64)
    scores = 4 * 4096 * 4096 * 4
    assert growth_on_meta(lambda: layer(x).sum().backward()) < scores / 4


def test_autocast_casts_a_shared_weight_once():
    layer, x = torch.nn.Linear(1024, 1024, device="meta"), torch.empty(1, 1024, device="meta")

    def forward():
        with torch.autocast("cuda", torch.bfloat16):
            y = x
            for _ in range(16):
                y = layer(y)

    # A meta tensor counts from its first use, so the weight is in the growth too.
    assert growth_on_meta(forward) == pytest.approx(1.5 * layer.weight.nbytes, rel=0.02)


def test_an_lstm_follows_autocast_and_a_loss_can_be_formatted():
    lstm, x = torch.nn.LSTM(8, 8, device="meta"), torch.empty(4, 2, 8, device="meta")
    with dtr.budget(None, device="meta"), torch.autocast("cuda", torch.float16):
        output, _ = lstm(x)
        assert output.dtype == torch.float16
        assert f"{output.sum():.3f}" == "1.000"
