"""An unedited Llama 3.1 8B with random weights, and the ways of training it that are compared."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from harness import memory, recipes, stand_in

Method = Callable[[], AbstractContextManager[Any]]
_CHUNK = 2048  # Tokens, as in TRL's chunked head.


def config(**changes: Any) -> Any:
    """That of Llama 3.1 8B, but for `changes`."""
    import transformers

    settings: dict[str, Any] = {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 1 << 20,
        "use_cache": False,
    }
    return transformers.LlamaConfig(**settings | changes)


def causal_model(model_config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """A language model on the card, with random weights."""
    import transformers

    with recipes.DEVICE:
        return transformers.AutoModelForCausalLM.from_config(model_config, dtype=dtype, **options)


def with_lora(model: Any, float32_adapters: bool) -> Any:
    """Freezes the model, and gives each of its linear layers an adapter of rank 16."""
    import peft

    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    with recipes.DEVICE:
        return peft.get_peft_model(model, adapters, autocast_adapter_dtype=float32_adapters)


class Llama8B:
    """In bf16 on the card, with fused AdamW. Fewer `layers` make it quicker to try."""

    def __init__(
        self, lora: bool, layers: int = 32, clips_gradients: bool = False, **widths: int
    ) -> None:
        model = causal_model(config(num_hidden_layers=layers, **widths), torch.bfloat16)
        self.blocks = list(model.model.layers)
        if lora:
            model = with_lora(model, float32_adapters=False)
        self.model = model.train()
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self._trained, fused=True)
        self._clips_gradients = clips_gradients
        self.chunks_its_loss = False

    def step(self, method: Method, length: int) -> float:
        """Returns its seconds."""
        tokens = torch.zeros(1, length, dtype=torch.long, device=recipes.DEVICE)
        torch.cuda.synchronize()
        start = stand_in.now_seconds()
        try:
            with method():
                self._find_loss(tokens).backward()
                if self._clips_gradients:
                    torch.nn.utils.clip_grad_norm_(self._trained, max_norm=1)
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        torch.cuda.synchronize()
        return stand_in.now_seconds() - start

    def _find_loss(self, tokens: torch.Tensor) -> Any:
        if not self.chunks_its_loss:
            return self.model(tokens, labels=tokens).loss

        def loss_of(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            logits = self.model.get_output_embeddings()(hidden).float()
            return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

        hidden = self.model.get_decoder()(tokens).last_hidden_state[0]
        chunks = zip(hidden.split(_CHUNK), tokens[0].split(_CHUNK), strict=True)
        losses = (checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks)
        return sum(losses) / tokens.numel()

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
                return checkpoint(function, *inputs, use_reentrant=False, **options)

        with self.checkpointed():
            for block in self.blocks:
                block._gradient_checkpointing_func = checkpoint_on_host
            yield
