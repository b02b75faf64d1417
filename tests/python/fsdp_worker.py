"""One rank of test_fsdp.py's job. It writes what it saw to FOLDER/fsdp.RANK.json."""

import gc
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from limited_training import fingerprint
from ranks import counting_collectives, run_rank, wait_while
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils.checkpoint import checkpoint

import torch_dtr as dtr
from torch_dtr.testing import evict_everything, history_size

WIDTH = 128
TOKENS = (128, 512, 2048)
BF16 = MixedPrecisionPolicy(torch.bfloat16)
ONLY_COUNT = {"min_bytes": 2**40}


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


class ClampsItsWeights(Block):
    """The next gather gives the bytes from before."""

    def forward(self, x):
        self.up.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


class HasUnevenShards(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH)


class HasAdapter(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))

    def body(self, x):
        return super().body(x + self.adapter(x))


class NormalizesInFloat32(Block):
    """As in a Llama in bf16, autograd saves a copy of the input, and lets the input go."""

    def body(self, x):
        wide = x.float()
        return super().body((wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype))


class NestedInFloat32(NormalizesInFloat32):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def body(self, x):
        return self.inner(super().body(x))


def make_model(block=Block, depth=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(depth)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in reversed(list(model.modules())):
        if isinstance(module, Block) or module is model:
            fully_shard(module, mesh=mesh, **options)
    torch.manual_seed(dist.get_rank())
    return model


def take_stored(model):
    stored = [vars(block).pop("stored") for block in model if "stored" in vars(block)]
    return sum(tensor.sin().sum() for tensor in stored)


def loss_of(model, tokens=64):
    return model(torch.randn(tokens, WIDTH)).float().square().mean() + take_stored(model)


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


def updated_while_gathered(model):
    one_pass(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model[1].unshard()
    optimizer.step()
    one_pass(model)


def accumulation(model):
    for is_last in (False, False, True):
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        one_pass(model)


def gradient_of_a_gradient(model):
    batch = torch.randn(64, WIDTH, requires_grad=True)
    loss = model(batch).sum()
    torch.autograd.grad(loss, batch, create_graph=True)
    loss.backward()


def under_autocast(model):
    with torch.autocast("cpu"):
        loss = loss_of(model) + loss_of(model)
    loss.backward()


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
    "an update while gathered": (updated_while_gathered, {}),
    "accumulation": (accumulation, {}),
    "create_graph": (gradient_of_a_gradient, {}),
    "autocast": (under_autocast, {}),
    "weights written in forward": (one_pass, {"block": ClampsItsWeights}),
    "uneven shards": (with_updates, {"block": HasUnevenShards}),
    "frozen weights": (with_updates, {"block": HasAdapter}),
    "a stored activation": (with_updates, {"block": StoresAnActivation}),
    "a stored loss": (with_updates, {"block": StoresALaterLoss}),
    "nested blocks": (with_updates, {"block": Nested}),
    "checkpointed blocks": (with_updates, {"block": Checkpointed}),
    "mixed precision": (with_updates, {"mp_policy": BF16}),
    "a resharded root": (with_updates, {"reshard_after_forward": True}),
    "no resharding": (with_updates, {"reshard_after_forward": False}),
}


def gradients_after(program, model):
    _, collectives = counting_collectives(program, model)
    return fingerprint([p.grad for p in model.parameters() if p.requires_grad]), collectives


def compare_program(program, options):
    plain, model = gradients_after(program, make_model(**options)), make_model(**options)
    with evict_everything(device="cpu") as run:
        ours = gradients_after(program, model)
    return {"plain": plain, "ours": ours, "recomputed_ops": run.stats.recomputed_ops}


def measure(model, program, growth=None, **options):
    """Lenient by default, because a refusal on one rank would leave the other waiting."""
    model.zero_grad()
    torch.manual_seed(dist.get_rank())
    gc.collect()
    before = dtr.memory_allocated("cpu")
    limit = growth and before + growth
    with dtr.budget(limit, device="cpu", **{"strict": False, **options}) as run:
        _, collectives = counting_collectives(program, model)
    return {
        "bits": (fingerprint([p.grad for p in model.parameters()]), collectives),
        "growth": run.stats.peak_bytes - before,
        "room": growth,
        "limit": limit,
        "recomputed_ops": run.stats.recomputed_ops,
        "planned_steps": run.stats.planned_steps,
    }


def deep_model(block=Block, **options):
    model = make_model(block, depth=8, **options)
    one_pass(model)
    return model


def compare_peaks(tokens):
    def step(model):
        loss_of(model, tokens).backward()

    model = deep_model()
    plain = measure(model, step, **ONLY_COUNT)
    least = measure(deep_model(Checkpointed), step, **ONLY_COUNT)["growth"]
    room = (least, (least + plain["growth"]) // 2)[dist.get_rank()]
    return {
        "plain": plain,
        "unlimited": measure(model, step),
        "limited": measure(model, step, room),
    }


UNLIMITED = {
    "inputs that autograd drops": {"block": NormalizesInFloat32, "mp_policy": BF16},
    "nested outputs": {"block": NestedInFloat32, "mp_policy": BF16},
    "weights that are not suspended": {"block": StoresALaterLoss},
}


def compare_unlimited(options):
    def step(model):
        batch = torch.randn(512, WIDTH, requires_grad=True)  # Else only a budget would hold it.
        (model(batch).sum() + take_stored(model)).backward()

    model = deep_model(**options)
    return {"plain": measure(model, step, **ONLY_COUNT), "unlimited": measure(model, step)}


def compare_training(log):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            loss_of(model, 512).backward()
            optimizer.step()

    plain = measure(deep_model(), train, **ONLY_COUNT)
    room = int(plain["growth"] * (0.45, 0.7)[dist.get_rank()])
    limited = measure(deep_model(), train, room, strict=True, policy="plan", log=log)
    return {"plain": plain, "limited": limited, "history": history_size()}


def without_an_attribute():
    model = make_model()
    plain = gradients_after(one_pass, model)
    model = make_model()
    moved = mock.patch("torch_dtr._adapters.fsdp._shards", side_effect=AttributeError("moved"))
    with moved, warnings.catch_warnings(record=True) as given, evict_everything() as run:
        warnings.simplefilter("always")
        ours = gradients_after(one_pass, model)
    return {
        "plain": plain,
        "ours": ours,
        "recomputed_ops": run.stats.recomputed_ops,
        "warnings": [str(warning.message) for warning in given],
    }


def write_on_one_rank(weight):
    if dist.get_rank() == 1:
        weight.to_local().data[3, 5] += 1


def change_weights_before_backward(scope):
    model = make_model()
    with scope:
        loss = loss_of(model)
        write_on_one_rank(model[1].up.weight)
        try:
            loss.backward()
        except RuntimeError as error:
            return str(error)
    return fingerprint([p.grad for p in model.parameters()])


def waiting_for_buffers(collective):
    """gloo's threads let go of buffers late, and then a peak would depend on timing."""

    def count_holders(arguments):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        storages = (torch._C._storage_Use_Count(t.untyped_storage()._cdata) for t in tensors)
        return sum(storages) + sum(t._use_count() for t in tensors)

    def call(self, **arguments):
        holders, in_use = count_holders(arguments.values()), dtr.memory_allocated("cpu")
        work = collective(self, **arguments)
        wait_while(
            lambda: (
                count_holders(arguments.values()) > holders or dtr.memory_allocated("cpu") > in_use
            )
        )
        return work

    return call


def report(_mode, folder):
    for kind in (_fsdp_collectives.DefaultAllGather, _fsdp_collectives.DefaultReduceScatter):
        kind.__call__ = waiting_for_buffers(kind.__call__)
    return {
        "programs": {name: compare_program(*program) for name, program in PROGRAMS.items()},
        "peaks": {tokens: compare_peaks(tokens) for tokens in TOKENS},
        "unlimited": {name: compare_unlimited(options) for name, options in UNLIMITED.items()},
        "training": compare_training(folder / "training.{rank}.log"),
        "unknown": without_an_attribute(),
        "changed": [
            change_weights_before_backward(scope)
            for scope in (
                dtr.budget(None, device="cpu", **ONLY_COUNT),
                dtr.budget(None, device="cpu"),
                evict_everything(device="cpu"),
            )
        ],
    }


if __name__ == "__main__":
    run_rank(report)
