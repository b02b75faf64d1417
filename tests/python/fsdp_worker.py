"""One rank of test_fsdp.py's job. It writes what it saw to FOLDER/fsdp.RANK.json."""

import gc

import torch
import torch.distributed as dist
from limited_training import fingerprint
from ranks import counting_collectives, run_rank, settled_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import torch_dtr as dtr
from torch_dtr.testing import evict_everything

WIDTH = 128
TOKENS = (128, 512, 2048)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def widen(self, x):
        return nn.functional.gelu(self.up(self.norm(x)))

    def body(self, x):
        return self.down(nn.functional.dropout(self.widen(x), 0.1))

    def forward(self, x):
        return x + self.body(x)


class Checkpointed(Block):
    def forward(self, x):
        return x + checkpoint(self.body, x, use_reentrant=False)


class StoresAnActivation(Block):
    def forward(self, x):
        wide = self.widen(x)
        self.stored = wide[1:]
        return x + self.down(wide)


class StoresALaterLoss(Block):
    """Backward comes to the stored loss before FSDP2 has gathered."""

    def forward(self, x):
        wide = self.widen(x)
        output = x + self.down(wide)
        self.stored = wide.square().mean()
        return output


class Nested(Block):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def body(self, x):
        return super().body(self.inner(self.norm(x)))


def make_model(block=Block, depth=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(depth)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in reversed(list(model.modules())):
        if isinstance(module, Block) or module is model:
            fully_shard(module, mesh=mesh, **options)
    torch.manual_seed(dist.get_rank())
    return model


def loss_of(model, tokens=64):
    loss = model(torch.randn(tokens, WIDTH)).float().square().mean()
    stored = [vars(block).pop("stored") for block in model if "stored" in vars(block)]
    return loss + sum(tensor.sin().sum() for tensor in stored)


def one_pass(model):
    loss_of(model).backward()


def two_forward_passes(model):
    for loss in [loss_of(model), loss_of(model)]:
        loss.backward()


def two_backward_passes(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()


def repeated_block(model):
    model.append(model[0])
    one_pass(model)


def inference_between(model):
    loss = loss_of(model)
    with torch.no_grad():
        scale = loss_of(model)
    (loss * scale).backward()


def overwritten_batch(model):
    batch = torch.randn(64, WIDTH)
    loss = model(batch + 1).sum()
    batch.zero_()
    loss.backward()


def gathered_by_hand(model):
    one_pass(model)
    model[1].unshard()
    scale = torch.randn(4 * WIDTH, WIDTH, requires_grad=True) * model[1].up.weight.detach().exp()
    (loss_of(model) * scale.mean()).backward()


def with_updates(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        one_pass(model)
        optimizer.step()


PROGRAMS = {
    "two forward passes": (two_forward_passes, {}),
    "two backward passes": (two_backward_passes, {}),
    "a repeated block": (repeated_block, {}),
    "inference in between": (inference_between, {}),
    "an overwritten batch": (overwritten_batch, {}),
    "weights gathered by hand": (gathered_by_hand, {}),
    "a stored activation": (with_updates, {"block": StoresAnActivation}),
    "a stored loss": (with_updates, {"block": StoresALaterLoss}),
    "nested blocks": (with_updates, {"block": Nested}),
    "checkpointed blocks": (with_updates, {"block": Checkpointed}),
    "mixed precision": (with_updates, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
    "no resharding": (with_updates, {"reshard_after_forward": False}),
}


def gradients_after(program, model):
    _, collectives = counting_collectives(program, model)
    return fingerprint([p.grad for p in model.parameters()]), collectives


def compare_program(program, options):
    plain, model = gradients_after(program, make_model(**options)), make_model(**options)
    with evict_everything(device="cpu") as run:
        ours = gradients_after(program, model)
    return {"plain": plain, "ours": ours, "recomputed_ops": run.stats.recomputed_ops}


def measure(block, tokens, growth=None, **options):
    """Lenient, because a refusal on one rank would leave the other waiting."""
    model = make_model(block, depth=8)
    loss_of(model).backward()
    model.zero_grad()
    gc.collect()
    before = settled_bytes()
    with dtr.budget(growth and before + growth, device="cpu", strict=False, **options) as run:
        bits = gradients_after(lambda model: loss_of(model, tokens).backward(), model)
    stats = run.stats
    return {"bits": bits, "growth": stats.peak_bytes - before, "recomputed": stats.recomputed_ops}


def compare_peaks(tokens):
    plain, peer = (measure(block, tokens, min_bytes=2**40) for block in (Block, Checkpointed))
    limit = (peer["growth"], (peer["growth"] + plain["growth"]) // 2)[dist.get_rank()]
    limited = measure(Block, tokens, limit) | {"limit": limit}
    return {"plain": plain, "unlimited": measure(Block, tokens), "limited": limited}


def change_weights_before_backward(scope):
    model = make_model()
    with scope as run:
        loss = loss_of(model)
        model[1].up.weight.to_local().data[3, 5] += 1
        try:
            loss.backward()
        except RuntimeError as error:
            return str(error)
    assert run.stats.recomputed_ops == 0
    return fingerprint([p.grad for p in model.parameters()])


def report(_mode, _folder):
    return {
        "programs": {name: compare_program(*program) for name, program in PROGRAMS.items()},
        "peaks": {tokens: compare_peaks(tokens) for tokens in TOKENS},
        "changed": [
            change_weights_before_backward(scope)
            for scope in (
                dtr.budget(None, device="cpu", min_bytes=2**40),
                dtr.budget(None, device="cpu"),
                evict_everything(device="cpu"),
            )
        ],
    }


if __name__ == "__main__":
    run_rank(report)
