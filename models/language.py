"""Causal language models from transformers, built from configs with random weights."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from models.workload import Recipe


def gpt2(tiny: bool) -> Recipe:
    layers, width, vocabulary = (4, 64, 256) if tiny else (8, 256, 2048)
    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=4,
        vocab_size=vocabulary,
        n_positions=256,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    return _causal_lm(model, model.transformer.h, shape=(4, 64) if tiny else (6, 256))


def llama(tiny: bool) -> Recipe:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_decoder_options(tiny)))
    return _causal_lm(model, model.model.layers, shape=(4, 64) if tiny else (8, 256))


def moe(tiny: bool) -> Recipe:
    """Mixtral: each token goes to its top two of four experts, so shapes depend on the data."""
    config = transformers.MixtralConfig(
        **_decoder_options(tiny), num_local_experts=4, num_experts_per_tok=2
    )
    model = transformers.MixtralForCausalLM(config)
    return _causal_lm(model, model.model.layers, shape=(8, 64) if tiny else (8, 256))


def _decoder_options(tiny: bool) -> dict[str, Any]:
    layers, width, inner, vocabulary = (4, 64, 176, 256) if tiny else (8, 256, 688, 2048)
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": vocabulary,
    }


def _next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _causal_lm(model: Any, blocks: nn.ModuleList, shape: tuple[int, int]) -> Recipe:
    model.loss_type = "ForCausalLM"  # transformers cannot tell from GPT-2's class name, and warns.
    vocabulary = model.config.vocab_size
    return Recipe(
        model, lambda: (torch.randint(vocabulary, shape),), _next_token_loss, blocks=list(blocks)
    )
