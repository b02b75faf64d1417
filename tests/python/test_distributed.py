"""DDP and FSDP2 under torchrun: two ranks that meet through files and talk over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import dtr_command

import torch_dtr as dtr

WORKER = Path(__file__).with_name("distributed_worker.py")
RANKS = (0, 1)

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")


def torchrun(mode, folder, *launcher):
    paths = [str(WORKER.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # That store would listen on every interface.
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={folder / mode}.rendezvous"]
    subprocess.run([*command, *launcher, WORKER, mode, folder], env=environment, check=True)
    return [json.loads((folder / f"{mode}.{rank}.json").read_text()) for rank in RANKS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def reports(folder):
    return torchrun("compare", folder)


@pytest.mark.parametrize("job", ["ddp", "fsdp", "collectives"])
def test_ranks_recompute_to_the_same_bits_and_replay_no_collective(reports, job):
    for report in reports:
        plain_bits, plain_collectives = report[job]["plain"]
        bits, collectives = report[job]["limited"]
        assert bits == plain_bits
        assert collectives == plain_collectives > 0
        assert report[job]["recomputed_ops"] > 0
    assert reports[0][job]["plain"] != reports[1][job]["plain"]


@pytest.mark.parametrize("job", ["ddp", "fsdp"])
def test_each_rank_keeps_its_own_limit_and_log(reports, folder, job):
    assert reports[0][job]["limit"] < reports[1][job]["limit"]
    for rank, report in enumerate(reports):
        assert report[job]["peak"] <= report[job]["limit"]
        assert_valid_log(folder / f"{job}.{rank}.log", report[job]["limit"])


def test_fsdp_weights_are_copied_once_and_freed_by_backward(reports):
    for report in reports:
        after_forward, after_backward = report["copies"]
        assert 0.65 < after_forward <= 1  # Only weights that a replay could need are copied.
        assert after_backward == 0


def test_unedited_script(reports, folder):
    limit = reports[0]["ddp"]["limit"]
    options = [f"--budget={limit}", "--device=cpu", f"--log={folder / 'unedited.log'}"]
    results = torchrun("unedited", folder, "-m", "--", "torch_dtr", *options)
    for rank in RANKS:
        assert results[rank] == reports[rank]["ddp"]["plain"][0]
        assert_valid_log(folder / f"unedited.{rank}.log", limit)


@pytest.mark.parametrize("name", ["c10d::allreduce_", "_c10d_functional::all_reduce"])
def test_collectives_cannot_opt_in_to_replay(name):
    with pytest.raises(ValueError, match="never replayed"):
        dtr.allow_replay(name)


def assert_valid_log(log, limit):
    header = json.loads(log.read_text().splitlines()[1])
    assert int(header["LIMIT"]) == limit
    subprocess.run([dtr_command(), "check", log], check=True)
    simulation = subprocess.check_output([dtr_command(), "simulate", log, "--json"])
    assert json.loads(simulation)["unlimited_peak_bytes"] > 1.25 * limit
