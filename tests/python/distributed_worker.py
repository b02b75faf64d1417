"""One rank of test_distributed.py's jobs. It writes what it saw to FOLDER/MODE.RANK.json."""

import contextlib
import gc
import os

import offloading
import torch
import torch.distributed as dist
from limited_training import fingerprint, model_state, plain_growth, run_limited, run_plain
from ranks import counting_collectives, run_rank, settled_bytes, wait_while
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_dtr as dtr
from examples.data_parallel import WIDTH, make_model, train
from torch_dtr.testing import evict_everything

CPU = torch.device("cpu")
RANK = int(os.environ["RANK"])


def data_parallel(fsdp):
    def prepare():
        model = make_model(CPU, fsdp)
        return lambda: [*train(model, CPU, steps=3), *model_state(model)]

    return prepare


def compare_training(prepare, log):
    """The ranks' limits differ, so they recompute different things at different times."""
    plain = counting_collectives(run_plain, prepare)
    room = int(plain_growth(prepare) * (0.45, 0.7)[RANK])
    (bits, stats, _), collectives = counting_collectives(
        run_limited, prepare, room, strict=True, log=log
    )
    return {
        "plain": plain,
        "limited": (bits, collectives),
        "recomputed_ops": stats.recomputed_ops,
        "limit": stats.limit_bytes,
        "peak": stats.peak_bytes,
    }


def bytes_held_by_fsdp(**options):
    """What a step holds after its forward pass, and when backward has come back to its input."""
    model = make_model(CPU, fsdp=True)
    inputs = torch.randn(16, 16, WIDTH, requires_grad=True)
    gc.collect()
    before, held = settled_bytes(), []

    def measure(*_):
        held.append(settled_bytes() - before)

    inputs.register_hook(measure)
    with dtr.budget("1GiB", device=CPU, **options):
        outputs = model(inputs)
        measure()
        outputs.sum().backward()
    return held


def held_beyond_plain_fsdp():
    """In outputs of a layer."""
    output_bytes = 16 * 16 * WIDTH * 4
    tracked, plain = bytes_held_by_fsdp(), bytes_held_by_fsdp(min_bytes=2**40)
    return [(ours - theirs) / output_bytes for ours, theirs in zip(tracked, plain, strict=True)]


def communicate_between_operators():
    torch.manual_seed(RANK)
    x = torch.randn(64, 64).sin()
    results = [x.exp()]  # Read before the collective overwrites its input.
    dist.all_reduce(x, async_op=True).wait()
    results.append(x.cos())
    gathered = [x.tan(), x.tanh()]
    dist.all_gather(gathered, results[0])
    results += [part.sqrt() for part in gathered]
    results.append(functional.all_reduce(x.sigmoid() + RANK, "sum", dist.group.WORLD).log())
    message = results[0] * 2
    (dist.send if RANK == 0 else dist.recv)(message, 1 - RANK)
    return fingerprint([*results, message.neg()])


def compare_collectives():
    plain = counting_collectives(communicate_between_operators)
    with evict_everything(device=CPU) as run:
        limited = counting_collectives(communicate_between_operators)
    return {"plain": plain, "limited": limited, "recomputed_ops": run.stats.recomputed_ops}


def offload_results_of_collectives(folder):
    def program():
        reduced = torch.full((64, 64), RANK + 1.0, requires_grad=True).sin().detach()
        dist.all_reduce(reduced)
        gathered = functional.all_gather_tensor(reduced * RANK, 0, dist.group.WORLD).wait()
        results = [reduced, gathered]
        return results, [result.cos() for result in results]

    want = fingerprint([tensor for tensors in program() for tensor in tensors])
    with evict_everything(device=CPU, offload=folder):
        results, computed = program()
        offloaded = [dtr.is_evicted(result) for result in results]
        return {"same": fingerprint(results + computed) == want, "offloaded": offloaded}


def count_live_bytes():
    gc.collect()
    return dtr.memory_allocated(CPU)


def offload_under(shard, folder):
    def program(scope):
        model = shard(offloading.make_model())
        optimizer = dtr.offload(torch.optim.AdamW(dtr.offload(model).parameters()))
        # The weights and DDP's buckets take two copies. A third, such as an earlier model or a
        # buffer that gloo's threads let go of late, would make the start the peak.
        wait_while(lambda: count_live_bytes() > 2.5 * offloading.WEIGHTS)
        with scope as run:
            for _ in range(3):
                model(offloading.make_batch() + RANK).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
        return fingerprint(model_state(model)), run

    want, _ = program(contextlib.nullcontext())
    got, run = program(evict_everything(device=CPU, offload=folder))
    return {
        "same": got == want,
        "offloaded_share": run.stats.offloaded_bytes / offloading.WEIGHTS,
        "explanation": str(run.explain()),
    }


def shard_each_layer(model):
    for module in (*model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def report(mode, folder):
    if mode == "unedited":
        return run_plain(data_parallel(fsdp=False))
    return {
        "ddp": compare_training(data_parallel(fsdp=False), folder / "ddp.{rank}.log"),
        "fsdp": compare_training(data_parallel(fsdp=True), folder / "fsdp.{rank}.log"),
        "collectives": compare_collectives(),
        "held": held_beyond_plain_fsdp(),
        "offloaded results": offload_results_of_collectives(folder),
        "offloading ddp": offload_under(torch.nn.parallel.DistributedDataParallel, folder),
        "offloading fsdp": offload_under(shard_each_layer, folder),
    }


if __name__ == "__main__":
    run_rank(report)
