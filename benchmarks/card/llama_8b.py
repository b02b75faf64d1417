"""An unedited Llama 3.1 8B with random weights, and the ways of training it that are compared."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from benchmarks.card import memory, recipes, stand_in

Method = Callable[[], AbstractContextManager[Any]]


class Llama8B:
    """In bf16 on the card, with fused AdamW. Fewer `layers` make it quicker to try."""

    def __init__(self, lora: bool, layers: int = 32) -> None:
        import peft
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=4096,
            intermediate_size=14336,
            num_hidden_layers=layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=1 << 20,
            use_cache=False,
        )
        with recipes.DEVICE:
            model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.blocks = list(model.model.layers)
            if lora:
                adapters = peft.LoraConfig(r=16, target_modules="all-linear")
                model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
        self.model = model.train()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, fused=True)

    def step(self, method: Method, length: int) -> float:
        """Returns its seconds."""
        tokens = torch.zeros(1, length, dtype=torch.long, device=recipes.DEVICE)
        torch.cuda.synchronize()
        start = stand_in.now_seconds()
        try:
            with method():
                self.model(tokens, labels=tokens).loss.backward()
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        torch.cuda.synchronize()
        return stand_in.now_seconds() - start

    def settle(self, method: Method, length: int, steps: int) -> tuple[float, int]:
        """The seconds and the peak of the last three of so many steps."""
        memory.release_cache()
        for _ in range(steps - 3):
            self.step(method, length)
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(self.step(method, length) for _ in range(3))
        return seconds, torch.cuda.max_memory_allocated()

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            yield
        finally:
            self.model.gradient_checkpointing_disable()

    @contextmanager
    def with_offloaded_checkpoint_inputs(self) -> Iterator[None]:
        """Outside its checkpoint, a block saves nothing but its input."""

        def checkpoint_on_host(function: Any, *inputs: Any, **options: Any) -> Any:
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                return torch.utils.checkpoint.checkpoint(
                    function, *inputs, use_reentrant=False, **options
                )

        with self.checkpointed():
            for block in self.blocks:
                block._gradient_checkpointing_func = checkpoint_on_host
            yield
