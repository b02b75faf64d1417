"""Fine-tuning a pretrained model whose logits make the peak. It downloads the model."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from harness.measure import Method, Subject, budgeted, plain
from harness.report import Report
from models.workload import digest

_MODEL, _BATCH = "distilbert/distilgpt2", (2, 1024)
_CHUNK = 128  # Tokens of each sample, in the chunked loss.
_TEMPERATURE, _BETA = 2.0, 0.1
_CHUNKED, _INEXACT = "checkpoint and a chunked loss", "dtr, exact=False"

# From the logits, the frozen model's logits and the labels, to a sum for each sample.
Score = Callable[[torch.Tensor, Callable[[], torch.Tensor], torch.Tensor], torch.Tensor]


def _log_likelihood(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))


def _cross_entropy(logits: torch.Tensor, _: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def _preference(logits: torch.Tensor, frozen: Any, labels: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        reference = _log_likelihood(frozen(), labels)
    return _log_likelihood(logits, labels) - reference


def _divergence(logits: torch.Tensor, frozen: Any, _: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        teacher = frozen()
    student = (logits / _TEMPERATURE).log_softmax(-1)
    terms = F.kl_div(student, (teacher / _TEMPERATURE).softmax(-1), reduction="none")
    return terms.sum(-1).sum()


_SCORES: dict[str, Score] = {"SFT": _cross_entropy, "DPO": _preference, "distillation": _divergence}


class _FineTuning(Subject):
    def __init__(self, name: str) -> None:
        import transformers

        self.name = name
        load = transformers.AutoModelForCausalLM.from_pretrained
        # The loaded weights lie in a mapped file, and would count only once they are read.
        self.model: Any = copy.deepcopy(load(_MODEL, use_cache=False, attn_pdrop=0.0)).train()
        self.frozen = None if name == "SFT" else copy.deepcopy(self.model).eval()
        torch.manual_seed(0)
        self.tokens = torch.randint(self.model.config.vocab_size, _BATCH)
        self.is_chunked = False

    def prepare(self) -> None:
        self.model.zero_grad()
        super().prepare()

    def step(self) -> None:
        torch.manual_seed(0)
        with torch.no_grad():
            frozen = self.frozen and self.frozen.base_model(self.tokens)[0]
        hidden, labels = self.model.base_model(self.tokens)[0], self.tokens.roll(-1, 1)

        def score(part: slice) -> torch.Tensor:
            return _SCORES[self.name](
                self.model.lm_head(hidden[:, part]),
                lambda: self.frozen.lm_head(frozen[:, part]),  # type: ignore[union-attr, index]
                labels[:, part],
            )

        if self.is_chunked:
            parts = (slice(first, first + _CHUNK) for first in range(0, _BATCH[1], _CHUNK))
            scores = [checkpoint(score, part, use_reentrant=False) for part in parts]
            total = torch.stack(scores).sum(0)
        else:
            total = score(slice(None))
        is_pair = self.name == "DPO"
        loss = -F.logsigmoid(_BETA * (total[0] - total[1])) if is_pair else total / labels.numel()
        loss.backward()

    def fingerprint(self, method: Method) -> list[str]:
        self.run(method)
        return [digest(weight.grad) for weight in self.model.parameters()]

    @contextmanager
    def checkpointed(self, is_chunked: bool = False) -> Iterator[None]:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.is_chunked = is_chunked
        try:
            yield
        finally:
            self.is_chunked = False
            self.model.gradient_checkpointing_disable()


def losses(options: Namespace) -> Report:
    """SFT, DPO and distillation of distilgpt2, against checkpointing and a chunked loss."""
    report = Report()
    for name in options.losses or _SCORES:
        _compare(_FineTuning(name), options.repeats, report)
    return report


def _compare(subject: _FineTuning, rounds: int, report: Report) -> None:
    want, resting = subject.fingerprint(plain), subject.resting_bytes()
    methods: dict[str, Method] = {
        "checkpoint": subject.checkpointed,
        _CHUNKED: partial(subject.checkpointed, is_chunked=True),
    }
    growth = {name: subject.peak_bytes(method) - resting for name, method in methods.items()}
    limits = {"dtr": growth["checkpoint"] // 2, _INEXACT: growth[_CHUNKED]}
    for name, limit in limits.items():
        methods[name] = budgeted(resting + limit, exact=name != _INEXACT)
        subject.warm_up(methods[name])
    samples = subject.interleave(methods, rounds, warm=True)
    for name in limits:
        if failure := samples[name].failure:
            report.check(f"{subject.name}: {name}", failure, "fits", met=False)
            return
        growth[name] = max(stats.peak_bytes for stats in samples[name].stats) - resting
    for name, measured in samples.items():
        times = measured.relative_to(samples["checkpoint"])
        report.add(loss=subject.name, method=name, growth_bytes=growth[name], **times)
    for name, peer, most in (("dtr", "checkpoint", 1.1), (_INEXACT, _CHUNKED, 1)):
        ratio = samples[name].relative_to(samples[peer])["time_ratio"]
        report.at_most(f"{subject.name}: time of {name} over that of {peer}", ratio, most)
    same = subject.fingerprint(methods["dtr"]) == want
    report.check(f"{subject.name}: bits", "identical" if same else "different", "identical", same)
