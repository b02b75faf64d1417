"""Llama as it is fine-tuned in practice, with other libraries' kernels.

Each function imports its libraries itself, as they may not be installed.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


def qlora(config: Any, device: torch.device) -> Any:
    """Random 4-bit weights under PEFT's adapters, loaded as a pretrained model would be."""
    import peft
    import transformers

    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        with device:
            transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)  # type: ignore[arg-type]
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=quantization,
            device_map={"": device},
            dtype=dtype,
            use_kernels=False,
        )
    adapters = peft.LoraConfig(
        r=8, lora_dropout=0.05, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, adapters)


@contextmanager
def ligers_kernels(fused_loss: bool = True) -> Iterator[None]:
    """Llamas that are made and run inside use Liger's norm, rotation, gate and loss."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model = modeling_llama.LlamaForCausalLM
    with patch.dict(vars(modeling_llama)), patch.object(model, "forward", model.forward):
        apply_liger_kernel_to_llama(fused_linear_cross_entropy=fused_loss)
        yield
