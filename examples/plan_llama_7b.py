"""Estimates whether a Llama 7B training step fits on a GPU, and at what slowdown, without the GPU.

python examples/plan_llama_7b.py --batch 8 --length 2048 --profile a100-80gb
"""

import argparse
import json
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_dtr as dtr

DTR = shutil.which("dtr", path=sysconfig.get_path("scripts")) or "dtr"
GIB = 2**30


def llama_7b() -> LlamaConfig:
    return LlamaConfig(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
    )


def make_step(
    config: LlamaConfig, batch: int, length: int, device: str = "meta"
) -> Callable[[], None]:
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.zeros(batch, length, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # The default on a GPU.

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def record(step: Callable[[], None], profile: str, log: Path) -> None:
    # A meta tensor counts once an operator has met it, and AdamW's state arises in the first step.
    with dtr.budget(None, device="meta", profile=profile):
        step()
    with dtr.budget(None, device="meta", profile=profile, log=log):
        step()


def memory_of(profile: str) -> int | None:
    with dtr.budget("auto", device="meta", profile=profile) as run:
        return run.stats.limit_bytes


def simulate(log: Path, limit: int | str | None) -> dict[str, Any]:
    command = [DTR, "simulate", str(log), f"--budget={limit or 'none'}", "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode > 1:  # 1 says that the step does not fit, which is an answer.
        raise SystemExit(result.returncode)
    return json.loads(result.stdout)


def verdict(result: dict[str, Any]) -> str:
    if result["status"] == "out_of_memory":
        needed = result["needed_bytes"] / GIB
        return f"does not fit: {result['failed_operator']} needs {needed:.1f} GiB"
    if result["status"] == "thrashed":
        return "does not fit: recomputation takes over"
    if result["recomputed_ops"] == 0:
        return "fits with no recomputation"
    return f"fits at a slowdown of {result['slowdown']:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--profile", default="a100-80gb", help="the GPU")
    parser.add_argument("--budget", help="a size (default: the GPU's memory)")
    parser.add_argument("--log", type=Path, help="keep the log, for dtr sweep and dtr report")
    options = parser.parse_args()
    if min(options.batch, options.length) < 1:
        parser.error("--batch and --length must be at least 1")
    try:
        memory = memory_of(options.profile)
    except ValueError as error:
        parser.error(str(error))

    with tempfile.TemporaryDirectory() as folder:
        log = options.log or Path(folder, "step.log")
        record(make_step(llama_7b(), options.batch, options.length), options.profile, log)
        result = simulate(log, options.budget or memory)

    print(f"Estimate for {options.profile}; nothing ran on a GPU.")
    print(f"Llama 7B, bf16, AdamW, {options.batch} x {options.length} tokens")
    peak, seconds = result["unlimited_peak_bytes"] / GIB, result["base_cost"] / 1e9
    print(f"With no limit: {peak:.1f} GiB, {seconds:.2f} s a step")
    print(f"In {result['budget_bytes'] / GIB:.1f} GiB: {verdict(result)}")


if __name__ == "__main__":
    main()
