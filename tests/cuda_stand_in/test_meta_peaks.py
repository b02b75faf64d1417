"""A Hugging Face model's peak on the meta device, against that of PyTorch's CUDA allocator."""

import contextlib
import gc

import pytest
import torch
from cuda_stand_in import set_flags_read_as
from transformers import AutoConfig, AutoModelForCausalLM

import torch_dtr as dtr

LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}
CONFIGS = {
    "llama": LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8000},
    "gpt2": {"n_layer": 6, "n_positions": 2048, "vocab_size": 8000},
}


def peak(device, name, mixed, checkpointed):
    gc.collect()
    before = dtr.memory_allocated(device)
    with torch.device(device):
        config = AutoConfig.for_model(name, use_cache=False, **CONFIGS[name])
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if mixed else torch.bfloat16
        )
        tokens = torch.zeros(8, 2048, dtype=torch.long)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=mixed or None)
    for _ in range(2):
        with dtr.budget(None, device=device) as run:
            with torch.autocast("cuda", torch.bfloat16) if mixed else contextlib.nullcontext():
                loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.stats.peak_bytes - before


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "mixed", "checkpointed"),
    [("llama", False, False), ("llama", True, False), ("llama", True, True), ("gpt2", True, False)],
)
def test_the_peaks_agree(name, mixed, checkpointed):
    set_flags_read_as(True)  # So that the mask has no padding there too.
    try:
        on_card = peak("cuda", name, mixed, checkpointed)
    finally:
        set_flags_read_as(False)
    on_meta = peak("meta", name, mixed, checkpointed)
    print(f"{name}, {mixed=}, {checkpointed=}: {on_meta / 2**30:.2f}, {on_card / 2**30:.2f} GiB")
    assert on_meta == pytest.approx(on_card, rel=0.05)
