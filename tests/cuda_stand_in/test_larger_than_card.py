"""The option offload_model on a card that is smaller than the model's weights."""

import contextlib
import ctypes
import gc
import re
import threading
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from cuda_stand_in import count, set_card
from torch import nn

import torch_dtr as dtr
from torch_dtr.integrations import lightning as for_lightning
from torch_dtr.integrations import transformers as for_transformers

MIB = 1 << 20
WIDTH, LAYERS = 768, 12
WEIGHTS = LAYERS * 7 * WIDTH * WIDTH * 4  # 189 MiB.
OPTIONS = {"offload": "host", "offload_model": True, "max_slowdown": 1e6}
CONFIG = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=WIDTH,
    intermediate_size=WIDTH,
    num_hidden_layers=LAYERS,
    num_attention_heads=6,
    use_cache=False,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaForCausalLM(CONFIG).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _small_card():
    square = torch.ones(64, 64, device="cuda", requires_grad=True)
    (square @ square).sum().backward()  # Both threads take cuBLAS's workspaces.
    set_card(count("used_bytes") + 3 * WEIGHTS // 4)


def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.zeros(1, 16, dtype=torch.long, device="cuda")
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextlib.contextmanager
def little_more_on_the_host_than_the_training_state():
    """The stand-in never touches pinned memory, so that is added to what the process holds."""
    gc.collect()
    torch._C._host_emptyCache()
    libc, done, levels = ctypes.CDLL(None), threading.Event(), []

    def take_level():
        libc.malloc_trim(0)
        levels.append(resident_bytes() + torch.cuda.host_memory_stats()["allocated_bytes.current"])

    def watch():
        while not done.wait(0.005):
            take_level()

    take_level()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    take_level()
    assert max(levels) - levels[0] <= 1.1 * 4 * WEIGHTS


def load(folder, **options):
    # Transformers would fetch kernels for the card from the Hub.
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)


def built_on_the_card(_):
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(CONFIG)


def loaded_onto_the_card(folder):
    return load(folder, device_map="cuda")


def moved_to_the_card(folder):
    return load(folder).to("cuda")


WAYS = [built_on_the_card, loaded_onto_the_card, moved_to_the_card]


def test_plain_pytorch_runs_out(saved):
    with pytest.raises(torch.OutOfMemoryError):
        moved_to_the_card(saved)


@pytest.mark.parametrize("make", WAYS)
def test_it_loads_and_trains_and_the_host_holds_little_more_than_it_must(make, saved):
    torch._C._host_emptyCache()
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    torch.cuda.reset_peak_host_memory_stats()
    with dtr.budget("auto", **OPTIONS) as run:
        model = make(saved)
        assert {weight.device.type for weight in model.parameters()} == {"cuda"}
        train(model)
    assert run.stats.offloaded_bytes > 3 * WEIGHTS
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] - before <= 1.1 * 4 * WEIGHTS


def test_a_checkpoint_that_was_saved_from_the_card_loads_again(saved, tmp_path):
    with dtr.budget("auto", **OPTIONS):
        model = loaded_onto_the_card(saved)
        optimizer = train(model, 1)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "all.pt")
        weights, state = torch.load(tmp_path / "all.pt")
        assert {weight.device.type for weight in weights.values()} == {"cuda"}
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        del weights, state
        train(model, 1)


@pytest.mark.parametrize("limit", ["auto", None])
def test_too_little_host_memory_is_refused_with_the_folder_as_a_way_out(limit, saved):
    """Either the limit or the card itself is the first to refuse."""
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"offload_limit.*folder"),
        dtr.budget(limit, **OPTIONS, offload_limit=WEIGHTS),
    ):
        train(loaded_onto_the_card(saved))


@pytest.mark.parametrize("way", ["block", "callback"])
def test_the_trainer_of_transformers_saves_and_resumes(way, saved, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": [1] * 4, "labels": [1] * 4}] * 16
    for start in (None, f"{tmp_path}/checkpoint-1"):
        callbacks = [for_transformers.BudgetCallback("auto", **OPTIONS)] * (way == "callback")
        block = contextlib.nullcontext() if callbacks else dtr.budget("auto", **OPTIONS)
        with little_more_on_the_host_than_the_training_state(), block:
            model = load(saved)
            trainer = transformers.Trainer(model, arguments, None, rows, callbacks=callbacks)
            assert trainer.train(start).global_step == 2
        del model, trainer, callbacks
        gc.collect()
    assert (tmp_path / "checkpoint-2/optimizer.pt").stat().st_size > 2 * WEIGHTS


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.LlamaForCausalLM(CONFIG)

    def training_step(self, *_):
        tokens = torch.zeros(1, 16, dtype=torch.long, device="cuda")
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["block", "callback"])
def test_lightning_saves_and_resumes(way, tmp_path):
    quiet = dict.fromkeys(["logger", "enable_progress_bar"], False)
    for epochs, start in ((1, None), (2, tmp_path / "last.ckpt")):
        callbacks = [for_lightning.BudgetCallback("auto", **OPTIONS)] * (way == "callback")
        callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "last"))
        block = dtr.budget("auto", **OPTIONS) if way == "block" else contextlib.nullcontext()
        with little_more_on_the_host_than_the_training_state(), block:
            trainer = lightning.Trainer(
                max_epochs=epochs, gradient_clip_val=1, callbacks=callbacks, **quiet
            )
            trainer.fit(Task(), [0], ckpt_path=start)
        assert trainer.global_step == epochs
        assert trainer.lightning_module.device.type == "cuda"
        del trainer, callbacks
        gc.collect()
