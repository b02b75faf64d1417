"""Fine-tunes a pretrained language model with Hugging Face's Trainer, under a memory limit.

python examples/huggingface_trainer.py --budget 2GiB
python examples/huggingface_trainer.py --budget 1.25GiB --lora
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_dtr as dtr


def add_lora(model: torch.nn.Module) -> torch.nn.Module:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05)
    return peft.get_peft_model(model, config)


def make_trainer(
    model: torch.nn.Module, rows: torch.Tensor, folder: str, batch: int, steps: int
) -> Trainer:
    arguments = TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=batch,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=torch.accelerator.is_available(),
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model=model, args=arguments, train_dataset=dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="2GiB", help="a size, 'auto' or 'none'")
    parser.add_argument("--lora", action="store_true", help="train low-rank adapters only")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    torch.manual_seed(0)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora:
        model = add_lora(model)

    # Python's own language reference serves as the text.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows = tokens.unfold(0, options.length, options.length)

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, rows, folder, options.batch, options.steps)
        with dtr.budget(None if options.budget == "none" else options.budget) as run:  # Added.
            trainer.train()
    print(run.stats)


if __name__ == "__main__":
    main()
