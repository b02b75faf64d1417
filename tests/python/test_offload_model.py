"""The option offload_model: models that are made, loaded, moved and saved inside a small budget."""

import contextlib
import copy
import gc
import gzip
import io
import zipfile
from functools import partial

import pytest
import safetensors.torch
import torch
from offloading import (
    DEPTH,
    WEIGHTS,
    WIDTH,
    assert_offloaded_within_limit,
    contents,
    limit_of,
    make_batch,
    make_model,
    make_pair,
    plainly_trained,
    train,
)
from support import assert_same_bits, budget, run_python
from torch import nn, optim
from torch.utils._pytree import tree_map_only

import torch_dtr as dtr

SHARE = 0.6  # Of the weights' size.


def small_budget(folder, share=SHARE):
    return budget(limit_of(share), offload=folder, offload_model=True)


def assert_exact(program, folder, share=SHARE):
    want = program()
    with small_budget(folder, share) as run:
        got = program()
    assert_offloaded_within_limit(run)
    assert_same_bits(got, want)


def test_a_model_is_built_and_trained_in_less_than_its_weights(tmp_path):
    assert_exact(plainly_trained, tmp_path)


def test_it_needs_somewhere_to_offload_to():
    with (
        pytest.raises(ValueError, match="offload_model needs offload"),
        budget(1, offload_model=True),
    ):
        pass


def test_an_inner_budget_inherits_it(tmp_path):
    with budget(None, offload=tmp_path, offload_model=True), budget(limit_of(SHARE)) as run:
        plainly_trained(1)
    assert_offloaded_within_limit(run)


def test_a_model_that_is_older_and_larger_than_the_budget(tmp_path):
    want, scope = plainly_trained(), small_budget(tmp_path)
    pair = make_pair()
    train(*pair, 1)
    with scope as run:
        train(*pair, 2)
    assert_offloaded_within_limit(run)
    assert_same_bits(contents(*pair), want)


def test_a_model_that_has_run_in_an_earlier_budget_is_taken_up_when_it_runs(tmp_path):
    want, scope = plainly_trained(), small_budget(tmp_path, 1.5)
    pair = make_pair()
    with budget(None), torch.no_grad():
        pair[0](make_batch())
    with scope as run:
        train(*pair)
    assert_offloaded_within_limit(run)
    assert_same_bits(contents(*pair), want)


def test_a_later_budget_without_it_leaves_new_models_alone(tmp_path):
    with small_budget(tmp_path):
        pass
    with pytest.raises(dtr.BudgetExceeded), budget(limit_of(SHARE), offload=tmp_path):
        make_model()


def test_a_model_changes_its_type_also_where_one_module_owns_all_weights(tmp_path):
    def program():
        torch.manual_seed(0)
        weights = nn.ParameterList(
            nn.Parameter(torch.randn(WIDTH, WIDTH) / 9) for _ in range(DEPTH)
        )
        return dict(weights.double().state_dict()), dict(make_model().bfloat16().state_dict())

    assert_exact(program, tmp_path)


def test_weights_and_moments_that_are_replaced_in_training(tmp_path):
    def program():
        model, optimizer = make_pair()
        for step in range(3):
            train(model, optimizer, 1)
            for place, (layer, _) in enumerate(model):
                old = layer.weight
                layer.weight = nn.Parameter(old.detach().roll(step + 1, 0))
                state = optimizer.state.pop(old)
                optimizer.state[layer.weight] = {name: 2 * value for name, value in state.items()}
                optimizer.param_groups[0]["params"][place] = layer.weight
        train(model, optimizer, 1)
        return contents(model, optimizer)

    assert_exact(program, tmp_path)


def test_weights_and_an_optimizer_that_are_written_by_hand(tmp_path):
    def program():
        torch.manual_seed(0)
        weights = list(make_model().parameters())
        moments = [torch.zeros_like(weight) for weight in weights]
        average = [weight.detach().clone() for weight in weights]
        for _ in range(3):
            hidden = make_batch()
            for weight in weights:
                hidden = (hidden @ weight).tanh()
            hidden.square().mean().backward()
            del hidden
            with torch.no_grad():
                for weight, moment, mean in zip(weights, moments, average, strict=True):
                    weight.sub_(moment.lerp_(weight.grad, 0.1))
                    mean.lerp_(weight, 0.1)
                    weight.grad = None
        return [weight.detach() for weight in weights], moments, average

    assert_exact(program, tmp_path)


def test_leaves_of_no_module_are_taken_up_from_the_second_step(tmp_path):
    scope = small_budget(tmp_path, 3)
    weights = [torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(4)]
    with scope:
        for _ in range(2):
            sum((make_batch() @ weight).sum() for weight in weights).backward()
        assert dtr.evict(weights[-1])


def test_deep_copies_of_a_model_and_of_its_state(tmp_path):
    def program():
        model, optimizer = make_pair()
        model[1][0].weight = model[0][0].weight
        best, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
        train(model, optimizer, 1)
        best["0.0.weight"].add_(1)
        return dict(best), dict(twin.state_dict()), contents(model, optimizer)

    assert_exact(program, tmp_path)


def load_from_an_open_file(path):
    with path.open("rb") as file:
        return torch.load(file)


LOADERS = {
    "path": torch.load,
    "mapped": partial(torch.load, mmap=True),
    "open file": load_from_an_open_file,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_saving_and_resuming(load, tmp_path):
    def program():
        model, optimizer = make_pair()
        train(model, optimizer, 2)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
        model, optimizer = make_pair()
        weights, state = load(tmp_path / "saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        del weights, state
        train(model, optimizer, 2)
        got = copy.deepcopy(contents(model, optimizer))
        (tmp_path / "saved.pt").unlink()
        return got

    assert_exact(program, tmp_path)


def test_what_was_loaded_does_not_change_with_its_file_and_stays_shared(tmp_path):
    whole, path = torch.arange(2.0 * WIDTH * WIDTH), tmp_path / "saved.pt"
    want = {"all": whole, "odd": [whole[1::2]], "step": torch.tensor(3), "name": "text"}
    torch.save(want, path)
    with small_budget(tmp_path):
        got = torch.load(path)
        path.write_bytes(b"")
        assert dtr.evict(got["all"])
        assert dtr.is_evicted(got["odd"][0])
    assert got.pop("name") == want.pop("name")
    assert_same_bits(got, want)


@pytest.mark.parametrize("packing", ["gzip", "deflate", "appended", "buffer"])
def test_an_archive_that_cannot_be_mapped_loads_as_usual(packing, tmp_path):
    want, path, saved = torch.arange(4096.0), tmp_path / "saved.pt", io.BytesIO()
    torch.save(want, saved)
    before = io.BytesIO()
    if packing == "appended":
        torch.save(-want, before)
    path.write_bytes(before.getvalue() + saved.getvalue())
    if packing == "gzip":
        path.write_bytes(gzip.compress(saved.getvalue()))
    if packing == "deflate":
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    with small_budget(tmp_path), (gzip.open if packing == "gzip" else open)(path, "rb") as file:
        file.seek(before.tell())
        got = torch.load(io.BytesIO(file.read()) if packing == "buffer" else file)
    assert_same_bits(got, want)


def test_a_whole_pickled_model_loads_as_usual(tmp_path):
    model, path = nn.Linear(WIDTH, WIDTH), tmp_path / "saved.pt"
    torch.save(model, path)
    with small_budget(tmp_path):
        loaded = torch.load(path, weights_only=False)
    path.write_bytes(b"")
    assert_same_bits(dict(loaded.state_dict()), dict(model.state_dict()))


def test_safetensors_saves_and_loads(tmp_path):
    def program():
        model, optimizer = make_pair()
        train(model, optimizer, 1)
        safetensors.torch.save_model(model, tmp_path / "saved")
        model = make_model()
        safetensors.torch.load_model(model, tmp_path / "saved")
        return dict(model.state_dict())

    assert_exact(program, tmp_path)


class Quantized(torch.Tensor):
    """Wraps other tensors, as torchao's weights and optimizer state do."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Quantized(**parts)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return cls(operator(args[0].codes), args[0].scale)
        return operator(*tree_map_only(cls, lambda t: t.codes * t.scale, args), **(kwargs or {}))


def test_weights_that_wrap_other_tensors(tmp_path):
    def program():
        model = nn.Sequential()
        for seed in range(4 * DEPTH):
            torch.manual_seed(seed)
            layer = nn.Linear(WIDTH, WIDTH)
            codes = torch.randint(-99, 99, (WIDTH, WIDTH), dtype=torch.int8)
            layer.weight = nn.Parameter(Quantized(codes, torch.tensor(2e-3)), requires_grad=False)
            model.append(layer)
        train(model, optim.SGD([layer.bias for layer in model]))
        return [layer.bias.detach() for layer in model]

    assert_exact(program, tmp_path)


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdamW32bit"])
def test_the_optimizers_of_bitsandbytes(name, tmp_path):
    import bitsandbytes

    def program():
        model, optimizer = make_pair(getattr(bitsandbytes.optim, name))
        train(model, optimizer, 2)
        return dict(model.state_dict())

    assert_exact(program, tmp_path)


def test_a_refusal_names_the_limit_of_offloading_and_a_way_out(tmp_path):
    scope = budget(
        limit_of(SHARE), offload=tmp_path, offload_limit=WEIGHTS // 8, offload_model=True
    )
    with pytest.raises(dtr.BudgetExceeded, match=r"offload_limit .* another disk"), scope:
        make_model()


def test_the_launcher_takes_it(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(32)))\n"
        "model(torch.ones(8, 256)).sum().backward()\n"
        "torch.optim.AdamW(model.parameters()).step()\n"
    )
    options = ["--budget", "4MiB", "--device", "cpu", "--offload", tmp_path, "--offload-model"]
    assert "offloaded" in run_python("-m", "torch_dtr", *options, script).stderr


def language_model():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=7,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("way", ["block", "callback"])
def test_the_trainer_of_transformers_loads_saves_and_resumes(way, tmp_path):
    import transformers

    from torch_dtr.integrations.transformers import BudgetCallback

    def program(output, limit=None):
        options = {"offload": tmp_path, "offload_model": True, "device": "cpu", "max_slowdown": 99}
        arguments = transformers.TrainingArguments(
            output,
            max_steps=3,
            save_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(6, 16).tolist()]
        for start in (None, f"{output}/checkpoint-2"):
            gc.collect()
            callbacks = [BudgetCallback(limit, **options)] if limit and way == "callback" else []
            in_block = limit and way == "block"
            with dtr.budget(limit, **options) if in_block else contextlib.nullcontext() as run:
                model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
                torch.manual_seed(0)
                model.resize_token_embeddings(130, mean_resizing=False)
                trainer = transformers.Trainer(model, arguments, None, rows, callbacks=callbacks)
                trainer.train(start)
                trainer.save_model(f"{output}/end")
            if limit:
                assert_offloaded_within_limit(run or callbacks[0].run)
            del model, trainer
        return safetensors.torch.load_file(f"{output}/end/model.safetensors")

    language_model().save_pretrained(tmp_path / "start")
    want = program(tmp_path / "plain")
    assert_same_bits(program(tmp_path / "ours", limit_of(1.2)), want)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["block", "callback"])
def test_lightning_saves_and_resumes(way, tmp_path):
    import lightning

    from torch_dtr.integrations.lightning import BudgetCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return (self.model(batch) - 1).square().mean()

        def configure_optimizers(self):
            return optim.AdamW(self.parameters())

    def program(limit=None):
        options = {"offload": tmp_path, "offload_model": True, "device": "cpu", "max_slowdown": 99}
        for epochs, start in ((1, None), (2, tmp_path / f"{limit}.ckpt")):
            task = trainer = None
            gc.collect()
            callbacks = [BudgetCallback(limit, **options)] if limit and way == "callback" else []
            in_block = limit and way == "block"
            with dtr.budget(limit, **options) if in_block else contextlib.nullcontext() as run:
                task = Task()
                trainer = lightning.Trainer(
                    accelerator="cpu",
                    max_epochs=epochs,
                    gradient_clip_val=0.01,
                    accumulate_grad_batches=2,
                    callbacks=callbacks,
                    logger=False,
                    enable_checkpointing=False,
                    enable_progress_bar=False,
                )
                trainer.fit(task, torch.utils.data.DataLoader(make_batch(), 16), ckpt_path=start)
                trainer.save_checkpoint(tmp_path / f"{limit}.ckpt")
            if limit:
                assert_offloaded_within_limit(run or callbacks[0].run)
        return dict(task.state_dict())

    want = program()
    assert_same_bits(program(limit_of(SHARE)), want)


def assign_data(weight, _):
    weight.data = weight.data - 0.1 * weight.grad


def set_storage(weight, _):
    weight.set_(weight - 0.1 * weight.grad)


def assign_gradients_data(weight, _):
    weight.grad.data = weight.grad.data.sign()


def swap_data(weight, other):
    weight.data, other.data = other.data, weight.data


def share_data(weight, other):
    weight.data = other.data


@pytest.mark.parametrize(
    "change", [assign_data, set_storage, assign_gradients_data, swap_data, share_data]
)
def test_a_loop_that_gives_each_weight_new_data(change, tmp_path):
    def program():
        (model, optimizer), other = make_pair(), make_model()
        for _ in range(2):
            model(make_batch()).sum().backward()
            with torch.no_grad():
                for pair in zip(model.parameters(), other.parameters(), strict=True):
                    change(*pair)
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), dict(other.state_dict())

    assert_exact(program, tmp_path)


def test_what_was_computed_from_the_weights_outlives_their_update(tmp_path):
    def program():
        model, optimizer = make_pair()
        copies = [weight.clone().detach() for weight in model.parameters()]
        train(model, optimizer, 2)
        return copies

    assert_exact(program, tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.LazyLinear(WIDTH),
        torch.no_grad()(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
        lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)),
    ],
    ids=["lazy", "parametrized", "hooked"],
)
def test_layers_that_make_their_weights_late(make_layer, tmp_path):
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(*(make_layer() for _ in range(DEPTH)))
        train(model, optim.AdamW(model.parameters()), 2)
        return dict(model.state_dict())

    assert_exact(program, tmp_path)


def test_experts_are_saved_in_their_original_format(tmp_path):
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=12,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )

    def save(name):
        torch.manual_seed(0)
        transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / name)
        return (tmp_path / name / "model.safetensors").read_bytes()

    want = save("plain")
    with small_budget(tmp_path) as run:
        got = save("ours")
    assert_offloaded_within_limit(run)
    assert got == want


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_weights_that_are_joined_in_the_forward_pass(join, tmp_path):
    def program():
        model, optimizer = make_pair()
        weights = list(model.parameters())
        for _ in range(2):
            hidden = make_batch()
            for pair in zip(weights[::2], weights[1::2], strict=True):
                hidden = (hidden @ join(pair).view(-1, WIDTH).t()).view(-1, 2, WIDTH).sum(1).tanh()
            hidden.square().mean().backward()
            nn.utils.clip_grad_norm_(weights, 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return contents(model, optimizer)

    assert_exact(program, tmp_path)


def test_a_cast_leaves_the_state_of_metrics_as_plain_pytorch_does(tmp_path):
    import torchmetrics

    def program():
        model = nn.Sequential(make_model(), torchmetrics.MeanMetric()).bfloat16()
        return model[1].mean_value, model[0][0][0].weight

    assert_exact(program, tmp_path)


def test_a_map_location_that_does_more_than_move(tmp_path):
    torch.save({"ones": torch.ones(WIDTH, WIDTH)}, tmp_path / "ones.pt")
    with small_budget(tmp_path):
        loaded = torch.load(tmp_path / "ones.pt", lambda storage, _: storage.share_memory_())
    assert loaded["ones"].is_shared()
    assert loaded["ones"].sum() == WIDTH * WIDTH


def test_what_lightning_has_loaded_does_not_change_with_its_file(tmp_path):
    import lightning

    torch.save({"average": torch.ones(2, WIDTH, WIDTH)}, tmp_path / "last.ckpt")
    with small_budget(tmp_path):
        kept = lightning.Fabric(accelerator="cpu").load(tmp_path / "last.ckpt")["average"]
        torch.save({"average": torch.zeros(2, WIDTH, WIDTH)}, tmp_path / "last.ckpt")
        assert kept.min() == 1


@pytest.mark.filterwarnings("ignore")
def test_what_a_lightning_hook_keeps_of_a_checkpoint_outlives_its_file(tmp_path):
    import fsspec
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, *_):
            return self.layer.weight.sum()

        def configure_optimizers(self):
            return optim.SGD(self.parameters())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["average"] = torch.ones(2, WIDTH, WIDTH)
            if self.current_epoch > 1:
                checkpoint["cannot be pickled"] = lambda: None

        def on_load_checkpoint(self, checkpoint):
            self.kept, self.array = checkpoint["average"][1], checkpoint["average"].numpy()

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    (path := tmp_path / "saved/last.ckpt").parent.mkdir()
    with small_budget(tmp_path):
        first, second = (
            lightning.Trainer(accelerator="cpu", max_epochs=n, **quiet) for n in (1, 2)
        )
        first.fit(Task(), [0])
        first.save_checkpoint(path)
        second.fit(task := Task(), [0], ckpt_path=path)
        saved = path.read_bytes()
        with pytest.raises(Exception, match=r"pickle|local object"):
            second.save_checkpoint(path)
        assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: saved}
        path.write_bytes(bytes(len(saved)))
        assert task.kept.min() == task.array.min() == 1
        for other in (tmp_path / ("long" * 60), "memory://saved/model[1].ckpt"):
            first.save_checkpoint(other)
            with fsspec.open(other) as file:
                assert torch.load(file)["epoch"] == 1


def test_state_whose_address_was_taken_stays_when_a_full_budget_opens(tmp_path):
    model, optimizer = make_pair()
    train(model, optimizer, 1)
    moment = optimizer.state[next(model.parameters())]["exp_avg"]
    address = moment.data_ptr()
    with small_budget(tmp_path, -2) as run:
        train(model, optimizer, 1)
        assert not dtr.evict(moment)
    assert_offloaded_within_limit(run)
    assert moment.data_ptr() == address
