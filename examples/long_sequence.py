"""Trains a small Llama on one long sequence, in less memory than its logits take.

python examples/long_sequence.py --budget 40MiB
python examples/long_sequence.py --budget 96MiB --exact
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import torch_dtr as dtr

VOCABULARY = 8192


def make_model(length: int) -> nn.Module:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=length,
        use_cache=False,  # Training never reads the keys and values that a cache would hold.
    )
    return LlamaForCausalLM(config)


def train(model: nn.Module, tokens: Tensor, steps: int) -> list[Tensor]:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="40MiB", help="a size, 'auto' or 'none'")
    parser.add_argument("--exact", action="store_true", help="keep plain PyTorch's bits")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = make_model(options.length).to(device)
    tokens = torch.randint(VOCABULARY, (1, options.length), device=device)

    limit = None if options.budget == "none" else options.budget
    with dtr.budget(limit, exact=options.exact) as run:  # Added.
        losses = train(model, tokens, options.steps)
    print(f"loss {losses[-1]:.4f}, {run.stats.split_ops} calls split\n{run.stats}")


if __name__ == "__main__":
    main()
