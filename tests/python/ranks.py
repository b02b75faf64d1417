"""Two ranks under torchrun, which meet through files and talk over loopback."""

import datetime
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

import torch_dtr as dtr

RANKS = (0, 1)


def torchrun(worker, mode, folder, *launcher):
    """Gives each rank's report."""
    here = Path(__file__).parent
    paths = [str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # That store would listen on every interface.
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={folder / mode}.rendezvous"]
    subprocess.run([*command, *launcher, here / worker, mode, folder], env=environment, check=True)
    return [json.loads((folder / f"{mode}.{rank}.json").read_text()) for rank in RANKS]


def wait_while(is_held):
    """gloo's threads let go of buffers late. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while is_held():
        assert time.monotonic() < deadline, "a buffer is never let go of"
        time.sleep(0.0005)


def run_rank(report):
    """A worker's main function."""
    mode, folder, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    store = (folder / f"{mode}.store").as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), len(RANKS), rank)
    gc.freeze()  # Or each collection would walk all of torch again.
    (folder / f"{mode}.{rank}.json").write_text(json.dumps(report(mode, folder)))
    gc.unfreeze()
    dist.destroy_process_group()


def counting_collectives(function, *arguments, **options):
    so_far = dist.group.WORLD._get_sequence_number_for_group
    before = so_far()
    return function(*arguments, **options), so_far() - before


def settled_bytes():
    """gloo's threads let go of a collective's buffers some time after it has returned."""
    before = None
    while before != (now := dtr.memory_allocated("cpu")):
        before = now
        time.sleep(0.2)
    return before
