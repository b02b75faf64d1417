"""Losses and other chains that run a few rows at a time."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from losses import LOSSES, Head
from support import assert_same_bits, budget, plain_peak
from test_log import names, simulate

import torch_dtr as dtr
from torch_dtr.testing import tile_everything


def limit_at(share, head):
    """The limit that allows this share of the plain step's growth."""
    head.model.zero_grad()
    resting = dtr.memory_allocated("cpu")
    peak = plain_peak(head.step)
    head.model.zero_grad()
    return resting + int(share * (peak - resting))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_fits_any_limit_down_to_little_more_than_its_logits(loss, dtype, monkeypatch):
    # On a CPU without bf16 instructions, oneDNN's product also needs its result in float32.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    head = Head(loss, dtype, tokens=256)
    want = head.step()
    for share in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4):
        limit = limit_at(share, head)
        with budget(limit, policy="online") as run:
            assert_same_bits(head.step(), want)
        assert run.stats.peak_bytes <= limit
    assert run.stats.tiled_ops > 0


@pytest.mark.parametrize("way", ["backward", "grad", "hook"])
def test_a_gradient_that_tiles_have_made_is_as_dense_as_a_plain_one(way):
    logits = torch.randn(64, 2048, requires_grad=True)
    labels, seen = torch.randint(2048, (64,)), []
    logits.register_hook(lambda gradient: seen.append(gradient) if way == "hook" else None)
    with budget(None) as run, tile_everything():
        loss = F.cross_entropy(logits * 2, labels)
        if way == "grad":
            seen += torch.autograd.grad(loss, logits)
        else:
            loss.backward()
        gradient = seen[0] if seen else logits.grad
        assert torch.ops.aten.is_non_overlapping_and_dense(gradient)
        assert torch.ops.aten.is_non_overlapping_and_dense(gradient.detach())
    assert run.stats.tiled_ops > 0


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("loss", ["smoothed", "logsumexp"])
def test_no_limit_is_refused_where_a_loss_reads_its_scores_twice(loss, exact):
    head = Head(loss)
    resting, plain = limit_at(0, head), limit_at(1, head)
    for percent in range(45, 101):
        head.model.zero_grad()
        with budget(resting + (plain - resting) * percent // 100, exact=exact) as run:
            head.step()
        assert run.stats.peak_bytes <= run.stats.limit_bytes


def soft_targets(scores):
    terms = F.binary_cross_entropy_with_logits(scores, scores.detach().sigmoid(), reduction="none")
    return terms.sum(-1).mean()


def signed_pairs(scores):
    signs = (torch.arange(1024) == torch.arange(512)[:, None]).float() * 2 - 1
    return -F.logsigmoid(signs * scores).sum()


def shifted_pair(scores):
    chosen, rejected = (
        part[:-1].log_softmax(-1)[:, 0].sum() for part in (scores[:256], scores[256:])
    )
    return -F.logsigmoid((chosen - rejected) / 100)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("loss_of", [soft_targets, signed_pairs, shifted_pair])
def test_no_limit_is_refused_where_a_lower_one_works(loss_of, exact):
    left, right = (torch.randn(rows, 16, requires_grad=True) for rows in (512, 1024))

    def fits(tenths_of_the_scores):
        limit = dtr.memory_allocated("cpu") + 512 * 1024 * 4 * tenths_of_the_scores // 10
        try:
            with budget(limit, exact=exact, max_slowdown=99):
                torch.autograd.grad(loss_of(left @ right.T * 2), (left, right))
        except dtr.BudgetExceeded:
            return False
        return True

    found = [fits(tenths) for tenths in range(5, 42)]
    assert found == sorted(found)
    assert found[-1]


def test_no_limit_is_refused_where_a_second_tensor_only_just_fits():
    head = Head("causal")
    resting, logits = limit_at(0, head), 2 * 96 * 2048 * 4
    for percent in range(190, 240):
        head.model.zero_grad()
        with budget(resting + logits * percent // 100, policy="online") as run:
            head.step()
        assert run.stats.tiled_ops > 0


@pytest.mark.parametrize("loss", LOSSES)
def test_under_the_planner_a_loss_runs_by_rows_and_layers_are_recomputed(loss):
    head = Head(loss, tokens=256, depth=128)
    want = head.step()
    # The logits fit, and half of the layers' results, which take as much.
    limit = limit_at(0, head) + int(1.7 * 2 * 256 * 2048 * 4)
    for _ in range(4):
        with budget(limit, policy="plan") as run:
            got = head.step()
        assert_same_bits(got, want)
        del got
        head.model.zero_grad()
    assert run.stats.recomputed_ops > run.stats.tiled_ops > 0
    assert run.stats.peak_bytes <= limit


def test_the_least_limit_counts_on_tiles():
    head = Head("causal", tokens=256)
    want, enough = head.step(), limit_at(0.45, head)
    with budget("min") as run:
        for _ in range(4):
            got = head.step()
    assert_same_bits(got, want)
    assert run.stats.tiled_ops > 0
    assert run.stats.limit_bytes <= enough + sum(tensor.nbytes for tensor in got)


@pytest.mark.parametrize("policy", ["online", "plan"])
def test_with_room_to_spare_nothing_runs_by_rows(policy):
    head = Head("smoothed")
    with budget(limit_at(1.02, head), policy=policy) as run:
        for _ in range(4):
            head.step()
    assert (run.stats.tiled_ops, run.stats.recomputed_ops) == (0, 0)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GPT2"])
def test_a_whole_model_has_the_same_bits_with_all_that_can_run_by_rows(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 515}
    if family != "GPT2":
        sizes |= {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, use_cache=False)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.arange(96)

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        loss = model.train()(tokens.view(2, -1), labels=tokens.view(2, -1)).loss
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in model.parameters())]

    want = step()
    with tile_everything(device="cpu") as run:
        assert_same_bits(step(), want)
    assert run.stats.tiled_ops > 50


def test_a_gated_activation_is_written_over_its_input():
    x, weight = torch.randn(4096, 8), torch.randn(8, 256, requires_grad=True)
    size = 4096 * 256 * 4

    def gated():
        return ((F.silu(x @ weight) * (x @ -weight)) @ weight.T).detach()

    want = gated()
    with budget(dtr.memory_allocated("cpu") + int(2.5 * size)) as run:
        assert_same_bits(gated(), want)
    assert run.stats.tiled_ops > 0


@pytest.mark.parametrize(
    "pick",
    [F.nll_loss, lambda scores, labels: scores.gather(-1, labels[:, None])],
    ids=["nll_loss", "gather"],
)
def test_a_bad_label_is_an_error_of_its_own_call(pick):
    x, labels = torch.randn(300, 257, requires_grad=True), torch.arange(300) % 257
    bad = labels.index_fill(0, torch.tensor(298), 257)
    with pytest.raises((IndexError, RuntimeError)) as plain:
        pick(x.log_softmax(-1), bad)
    with tile_everything(device="cpu") as run:
        scores = x.log_softmax(-1)
        with pytest.raises(plain.type, match="257 is out of bounds"):
            pick(scores, bad)
        got = pick(scores, labels).detach()
    assert_same_bits(got, pick(x.log_softmax(-1), labels).detach())
    assert run.stats.tiled_ops > 0


def test_labels_of_one_byte_are_not_taken_for_the_ignored_one():
    x, labels = torch.randn(256, 300, requires_grad=True), torch.arange(256).byte()
    with tile_everything(device="cpu") as run:
        got = F.cross_entropy(x, labels).detach()
    assert run.stats.tiled_ops > 0
    assert_same_bits(got, F.cross_entropy(x, labels).detach())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16], ids=str)
def test_casts_of_rare_types_run_whole(dtype):
    x = torch.rand(512, 512).mul(9).to(dtype)
    with tile_everything(device="cpu") as run:
        got = x.clone().float()
    assert run.stats.tiled_ops == 0
    assert_same_bits(got, x.float())


def test_a_result_that_was_born_evicted_outlasts_a_change_of_its_input():
    x = torch.randn(300, 257, requires_grad=True)
    want = (x * 2).softmax(-1).detach()
    with tile_everything(device="cpu") as run:
        got = (x * 2).softmax(-1)
        with torch.no_grad():
            x.zero_()
        assert_same_bits(got.detach(), want)
    assert run.stats.tiled_ops > 0


def test_a_gradient_that_ran_by_rows_is_an_ordinary_one_afterwards():
    x, labels = torch.randn(300, 257, requires_grad=True), torch.arange(300) % 257

    def train():
        x.grad = None
        for _ in range(2):
            F.cross_entropy(x * 2, labels).backward()
        return x.grad

    want = train()
    with tile_everything(device="cpu") as run:
        got = train()
    assert run.stats.tiled_ops > 0
    assert_same_bits(got, want)
    assert not dtr.is_checkpoint(got)


@pytest.mark.parametrize("policy", ["online", "plan"])
def test_the_simulator_knows_what_can_run_by_rows(tmp_path, policy):
    head = Head("soft-capped", tokens=256)
    limit = limit_at(0.4, head)
    for name, allowed in {"tight": limit, "loose": None}.items():
        with budget(allowed, policy=policy, log=tmp_path / name) as run:
            head.step()
        head.model.zero_grad()
        if name == "tight":
            real = run.stats
        result = simulate(tmp_path / name, "--budget", limit, "--policy", policy)
        assert result["status"] == "ok"
        assert result["tiled_ops"] == pytest.approx(real.tiled_ops, rel=0.5)
        assert result["peak_bytes"] == pytest.approx(real.peak_bytes, rel=0.05)
    assert names(tmp_path / "tight") == names(tmp_path / "loose")


def test_an_explanation_says_what_ran_by_rows():
    head = Head("causal", tokens=256)
    with budget(limit_at(0.45, head)) as run:
        head.step()
    explanation = run.explain()
    counts = [row["tiled_operators"] for row in explanation.to_dict()["recomputed"]]
    assert sum(counts) == run.stats.tiled_ops > 0
    assert "ran by rows" in str(explanation)
