"""Kernels that Transformers loads with the `kernels` package, here from a mock in hub_kernel/."""

from pathlib import Path

import kernels
import pytest
import torch
import transformers
from limited_training import assert_exact_under_limit, model_state
from support import assert_replays_exactly, budget

import torch_dtr as dtr

OPERATOR = "_mock_activation_cpu_1a2b3c4::silu"
VOCABULARY = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def training(folder, layer, **changes):
    mock = kernels.LocalLayerRepository(Path(__file__).parent / "hub_kernel", layer_name=layer)
    with kernels.use_kernel_mapping({"SiLU": {"cpu": mock}}, inherit_mapping=False):
        model = transformers.LlamaForCausalLM.from_pretrained(folder, use_kernels=True, **changes)
        model.train()

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for tokens in torch.randint(VOCABULARY, (2, 8, 64)):
            optimizer.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
        return model_state(model)

    return train


def explain(train):
    with budget(None) as run:
        train()
    return str(run.explain())


def assert_recomputed(folder, layer, name):
    def program():
        train = training(folder, layer, num_hidden_layers=1)  # Depth makes this check slow.
        return train()

    assert "custom operator" not in explain(training(folder, layer))
    assert_exact_under_limit(lambda: training(folder, layer))
    assert name in assert_replays_exactly(program)


@pytest.mark.filterwarnings("error:torch_dtr")
def test_a_triton_kernel_needs_no_permission(folder):
    assert_recomputed(folder, "TritonSilu", "triton::silu_kernel")


def test_an_operator_stays_in_memory_until_a_pattern_allows_it(folder):
    assert f'dtr.allow_replay("{OPERATOR}")' in explain(training(folder, "OperatorSilu"))
    assert_exact_under_limit(lambda: training(folder, "OperatorSilu"))

    dtr.allow_replay("_mock_activation_*::silu")
    assert_recomputed(folder, "OperatorSilu", OPERATOR)
