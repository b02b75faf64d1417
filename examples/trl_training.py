"""Trains with TRL's SFT, DPO or GRPO under a memory limit, in place of TRL's checkpointing.

python examples/trl_training.py sft --budget 140MiB
python examples/trl_training.py dpo --budget 140MiB
python examples/trl_training.py grpo --budget 140MiB
"""

import argparse
import random
import string
import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer

import torch_dtr as dtr

SEQUENCES, PROMPT, COMPLETION = 8, 96, 16


def save_tiny_model(folder: str) -> None:
    """TRL loads DPO's and GRPO's reference models by their path, so the model needs one."""
    letters = ["<end>", "<pad>", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    special = {"eos_token": "<end>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(letters),
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=12,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def random_texts(**lengths: int) -> Dataset:
    draw = random.Random(0).choices
    rows = [
        {name: "".join(draw(string.ascii_lowercase, k=length)) for name, length in lengths.items()}
        for _ in range(32)
    ]
    return Dataset.from_list(rows)


def count_vowels(completions: list[str], **_: Any) -> list[float]:
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


def make_trainer(method: str, model: str, folder: str, steps: int, **changes: Any) -> Trainer:
    has_accelerator = torch.accelerator.is_available()
    settings = {
        "output_dir": folder,
        "activation_checkpointing": False,  # TRL turns it on, and the budget takes its place.
        "per_device_train_batch_size": SEQUENCES // 2 if method == "dpo" else SEQUENCES,
        "max_steps": steps,
        "learning_rate": 1e-4,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not has_accelerator,
        "bf16": has_accelerator,  # Many CPUs are very slow at it.
    } | changes
    if method == "sft":
        data = random_texts(prompt=PROMPT, completion=COMPLETION)
        return trl.SFTTrainer(model, args=trl.SFTConfig(**settings), train_dataset=data)
    if method == "dpo":
        data = random_texts(prompt=PROMPT, chosen=COMPLETION, rejected=COMPLETION)
        return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=data)
    config = trl.GRPOConfig(num_generations=4, max_completion_length=COMPLETION, **settings)
    data = random_texts(prompt=PROMPT)
    return trl.GRPOTrainer(model, count_vowels, args=config, train_dataset=data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("method", choices=("sft", "dpo", "grpo"))
    parser.add_argument("--budget", default="140MiB", help="a size, 'auto' or 'none'")
    parser.add_argument("--model", help="a name on the Hub (default: a tiny random Llama)")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            save_tiny_model(folder)
        trainer = make_trainer(options.method, options.model or folder, folder, options.steps)
        with dtr.budget(None if options.budget == "none" else options.budget) as run:  # Added.
            trainer.train()
    print(run.stats)


if __name__ == "__main__":
    main()
