"""The option exact=False: products and sums across rows that run by tiles."""

import copy
import functools
import json
import random

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from losses import LOSSES
from support import assert_same_bits, budget, plain_peak, run_python
from test_log import simulate
from torch import nn

import torch_dtr as dtr
from torch_dtr.testing import evict_all, tile_everything

SAMPLES, TOKENS, WIDTH, WORDS = 2, 512, 16, 1999  # No vector's length divides that.
LOGITS = SAMPLES * TOKENS * WORDS * 4


def flat(logits, labels):
    return logits.float().flatten(0, 1), labels.flatten()


def soft_labels(logits, labels):
    return torch.arange(WORDS).eq(labels[..., None]).to(logits.dtype)


def with_accuracy(logits, labels):
    return F.cross_entropy(*flat(logits, labels)) + (logits.argmax(-1) == labels).sum() * 0


def paired(logits, _):
    return (logits[0] - logits[1]).detach().abs().mean() + logits.square().mean()


MORE_LOSSES = {
    "weighted classes": lambda x, y: F.cross_entropy(
        *flat(x, y), weight=torch.linspace(1, 2, WORDS)
    ),
    "batch mean": lambda x, y: F.kl_div(
        x.log_softmax(-1), (x.detach() / 2).softmax(-1), reduction="batchmean"
    ),
    "squared error": lambda x, y: F.mse_loss(x, soft_labels(x, y)),
    "huber": lambda x, y: F.huber_loss(x, soft_labels(x, y)),
    "many labels": lambda x, y: F.binary_cross_entropy_with_logits(x, soft_labels(x, y)),
    "with accuracy": with_accuracy,
    "paired": paired,
}


class Model(nn.Module):
    def __init__(self, head="trained"):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.layer = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=head in ("trained", "autocast"))
        self.tokens, self.kind = torch.randint(WORDS, (SAMPLES, TOKENS)), head
        if head == "tied":
            self.head.weight = self.embedding.weight
        self.head.requires_grad_(head not in ("frozen", "frozen and sliced"))
        if head == "adapted":
            adapters = peft.LoraConfig(r=4, target_modules=["head"], init_lora_weights=False)
            peft.inject_adapter_in_model(adapters, self).layer.requires_grad_()

    def forward(self):
        hidden = self.layer(self.embedding(self.tokens)).tanh()
        if self.kind == "frozen and sliced":  # PyTorch then multiplies sample by sample.
            hidden = torch.cat([hidden, hidden[:, :1]], 1)[:, :-1]
        is_cast = self.kind == "autocast" and hidden.dtype == torch.float32
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            return self.head(hidden)

    def step(self, loss_of=LOSSES["causal"]):
        self.zero_grad()
        loss = loss_of(self(), self.tokens)
        loss.backward()
        found = [loss.detach(), *(p.grad for p in self.parameters() if p.requires_grad)]
        self.zero_grad()
        return found


def room_for(logits):
    return dtr.memory_allocated("cpu") + int(logits * LOGITS)


def assert_as_near(got, plain, true):
    """At most twice plain PyTorch's error, which counts as no less than one rounding."""
    for ours, theirs, right in zip(got, plain, true, strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (
            theirs.dtype,
            theirs.shape,
            theirs.stride(),
        )
        least = torch.finfo(theirs.dtype).eps * right.norm()
        assert (ours - right).norm() <= 2 * max((theirs - right).norm(), least)


def in_float64(loss_of):
    """The losses that Hugging Face wrote would cast down again."""

    def loss_in_float64(logits, labels):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "float", lambda self: self.double())
            patch.setattr(
                torch, "linspace", lambda *sizes, make=torch.linspace: make(*sizes).double()
            )
            return loss_of(logits, labels)

    return loss_in_float64


def check_in_less_than_the_logits(model, loss_of, logits):
    plain, true = model.step(loss_of), copy.deepcopy(model).double().step(in_float64(loss_of))
    with budget(room_for(logits), exact=False) as run:
        got = model.step(loss_of)
    assert_as_near(got, plain, true)
    assert run.stats.split_ops > 0
    assert run.stats.peak_bytes <= run.stats.limit_bytes


@pytest.mark.parametrize("loss", [*LOSSES, *MORE_LOSSES])
def test_a_loss_fits_in_half_of_its_logits(loss):
    check_in_less_than_the_logits(Model(), (LOSSES | MORE_LOSSES)[loss], 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "head", ["trained", "frozen", "frozen and sliced", "tied", "adapted", "autocast"]
)
def test_any_kind_of_head(head, dtype):
    check_in_less_than_the_logits(Model(head).to(dtype), LOSSES["causal"], 0.3)


def test_a_transducer_sums_its_gradient_over_each_of_two_axes():
    torch.manual_seed(0)
    tensors = [torch.randn(2, 40, 1, 512), torch.randn(2, 1, 50, 512), torch.randn(512, 64) / 20]

    def step(dtype):
        frames, words, weight = leaves = [
            t.to(dtype).requires_grad_() for t in map(torch.clone, tensors)
        ]
        loss = ((frames + words).tanh() @ weight).log_softmax(-1)[..., 0].sum()
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    plain, true = step(torch.float32), step(torch.float64)
    with budget(room_for(0.85), exact=False) as run:  # Its joint takes one such unit.
        got = step(torch.float32)
    assert_as_near(got, plain, true)
    assert run.stats.split_ops > 0


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_whole_model_never_holds_a_wide_tensor(is_adapted):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": WORDS}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(WORDS, (8, 256))
    if is_adapted:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    def step():
        loss = model(tokens, labels=tokens).loss
        return [
            loss.detach(),
            *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad]),
        ]

    want, runs = step(), []
    limit = room_for(1)  # Each wide tensor takes two.
    for policy in ("online", "plan", "plan", "plan"):
        with budget(limit, exact=False, policy=policy, max_slowdown=99) as run:
            runs.append([tensor.numpy().copy() for tensor in map(torch.clone, step())])
        assert run.stats.peak_bytes <= limit
    for found in runs:
        assert [one.tobytes() for one in found] == [one.tobytes() for one in runs[0]]
    for got, right in zip(runs[0], want, strict=True):
        assert (torch.from_numpy(got) - right).norm() <= 1e-4 * right.norm()


@pytest.mark.parametrize("loss", ["causal", "sliced", "preference"])
def test_the_bits_do_not_depend_on_what_is_evicted(loss):
    model, found = Model(), []
    dice = random.Random(0)

    def evicting(logits, labels):
        logits.register_hook(lambda gradient: (evict_all(), gradient)[1])
        return LOSSES[loss](logits if dice.random() < 0.5 else dtr.pin(logits) or logits, labels)

    limit = room_for(1.9)
    for policy in ("online", "lru", "random", "largest", "plan", "plan", "plan"):
        with budget(limit, exact=False, policy=policy, max_slowdown=99) as run:
            found.append([tensor.numpy().tobytes() for tensor in model.step(evicting)])
        assert run.stats.split_ops > 0
    assert found == found[:1] * len(found)


def test_each_tile_of_the_logits_gradient_is_made_once():
    model = Model()
    with budget(room_for(0.5), exact=False) as run:
        model.step()
    (head,) = [r for r in run.explain().to_dict()["recomputed"] if r["module"] == "head"]
    assert (head["operators"], head["split_operators"]) == (
        2,
        1,
    )  # For the loss, and for all gradients.
    assert "1 split (inexact)" in str(run.explain())


@pytest.mark.parametrize("loss", [*LOSSES, *MORE_LOSSES])
def test_a_step_that_has_room_is_not_split(loss):
    step = functools.partial(Model().step, (LOSSES | MORE_LOSSES)[loss])
    want = step()
    for is_limited in (False, True):
        with budget(plain_peak(step) if is_limited else None, exact=False) as run:
            assert_same_bits(step(), want)
        assert run.stats.split_ops == 0


@pytest.mark.parametrize("loss", ["smoothed", "softplus", "squared error", "many labels", "paired"])
def test_no_limit_is_refused_around_where_splitting_ends(loss):
    model, were_split = Model(), set()
    for logits in (1.5, 1.9, 2.1, 2.5, 2.8, 3.1, 3.5, 3.9, 4.3, 5.5):
        with budget(room_for(logits), exact=False, policy="online") as run:
            model.step((LOSSES | MORE_LOSSES)[loss])
        were_split.add(run.stats.split_ops > 0)
    assert were_split == {False, True}


def test_blocks_leave_room_for_the_gradients_and_for_what_has_stayed_whole():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 1, "intermediate_size": WORDS}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=3, use_cache=False, **sizes
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(WORDS, (4, 256))
    for logits in (2.3, 2.5, 4.5, 4.7):
        with budget(room_for(logits), exact=False, policy="online", max_slowdown=99) as run:
            model(tokens, labels=tokens).loss.backward()
            model.zero_grad()
        assert run.stats.split_ops > 0


def test_a_small_batch_is_not_split_for_following_a_large_one():
    torch.manual_seed(0)
    hidden, weight = torch.randn(SAMPLES * TOKENS, WIDTH), torch.randn(WIDTH, WORDS)
    want = (hidden[:100] @ weight).logsumexp(-1)
    with budget(room_for(0.5), exact=False) as run, torch.no_grad():
        (hidden @ weight).logsumexp(-1)
        split_for_the_large_one = run.stats.split_ops
        assert_same_bits((hidden[:100] @ weight).logsumexp(-1), want)
    assert run.stats.split_ops == split_for_the_large_one > 0


def test_a_sum_in_float64_keeps_that_precision():
    terms = torch.rand(512, 1024)
    want = (terms * 3).sum(dtype=torch.float64)
    with tile_everything(device="cpu", exact=False) as run:
        got = (terms * 3).sum(dtype=torch.float64)
    torch.testing.assert_close(got, want, rtol=1e-13, atol=0)
    assert run.stats.split_ops > 0


def test_the_default_is_exact_and_its_refusal_names_the_option():
    model = Model()
    with pytest.raises(dtr.BudgetExceeded, match="exact=False"), budget(room_for(0.5)):
        model.step()
    with pytest.raises(dtr.BudgetExceeded) as refusal, budget(room_for(0.001), exact=False):
        model.step()
    assert "exact=False" not in str(refusal.value)
    with pytest.raises(dtr.BudgetExceeded), budget(room_for(0.5), exact=False, tiles=False):
        model.step()


@pytest.mark.parametrize("offloads", [False, True])
def test_logits_that_the_loop_holds_through_an_update_stay_evicted_and_right(offloads, tmp_path):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            logits = model()
            LOSSES["causal"](logits, model.tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [logits.detach().amax(-1), *(p.detach() for p in model.parameters())]

    want, model = train(Model()), Model()
    options = {"offload": tmp_path, "offload_model": True} if offloads else {}
    with budget(room_for(0.5), exact=False, **options):
        got = train(model)
    torch.testing.assert_close(got, want)


def test_a_gradient_that_nothing_reads_is_there_when_backward_returns():
    model = Model()
    model.requires_grad_(False).head.weight.requires_grad_()
    want = model.step()[1]
    with budget(room_for(0.5), exact=False):
        LOSSES["causal"](model(), model.tokens).backward()
        assert not dtr.is_checkpoint(model.head.weight.grad)
    torch.testing.assert_close(model.head.weight.grad, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_each_form_of_product_and_sum(dtype):
    """Small whole numbers add up exactly in any order."""
    torch.manual_seed(0)
    x, y = (torch.randint(-1, 2, (3, 70, width)).to(dtype) for width in (24, 40))
    w = torch.randint(-1, 2, (3, 24, 40)).to(dtype)
    calls = [
        lambda: x[0] @ w[0],
        lambda: x[:, 1:] @ w,
        lambda: torch.bmm(x, w[:1].expand(3, -1, -1)),
        lambda: x[0].T @ y[0],
        lambda: x.mT @ y,
        lambda: torch.addmm(w[0, 0], x[0], w[0], alpha=2, beta=3),
        lambda: torch.addmm(y[0], x[0], w[0]),
        x.sum,
        lambda: x[:, :64, :16].mean((0, 1), dtype=torch.float32) * 3 * 64,
        *(
            lambda d=d: y[:, 2:].sum(d, keepdim=len(d) == 1)
            for d in [(0,), (1,), (0, 1), (0, -1), (1, 2)]
        ),
    ]
    for call in calls:
        want = call()
        with tile_everything(device="cpu", exact=False) as run:
            got = call()
            torch.testing.assert_close(got, want, check_stride=True)
        assert run.stats.split_ops > 0


def test_a_bad_product_is_an_error_of_its_own_call():
    x = torch.randn(256, 32)
    with tile_everything(device="cpu", exact=False):
        for other in (torch.randn(31, 64), torch.randn(32, 64).double()):
            with pytest.raises(RuntimeError, match=r"shapes|dtype"):
                x @ other


@pytest.mark.parametrize("exact", [True, False])
def test_the_simulator_knows_what_splitting_saves(exact, tmp_path):
    model, log = Model(), tmp_path / "step.log"
    limit = room_for(0.5)
    with budget(None if exact else limit, exact=exact, log=log, policy="online") as run:
        model.step()
    options = ["--budget", str(limit), "--policy", "online"]
    found = simulate(log, *options, *["--inexact"] * exact)
    assert (found["status"], found["split_ops"]) == ("ok", 4)
    if not exact:
        assert (found["recomputed_ops"], found["tiled_ops"]) == (
            run.stats.recomputed_ops,
            run.stats.tiled_ops,
        )
    assert simulate(log, *options, "--exact", check=False)["status"] == "out_of_memory"


def test_the_launcher_takes_the_option(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\nprint((torch.ones(4096, 8) @ torch.ones(8, 4096)).mean().item())"
    )
    done = run_python(
        "-m", "torch_dtr", "--budget", "16MiB", "--device", "cpu", "--inexact", script
    )
    assert json.loads(done.stdout) == 8
