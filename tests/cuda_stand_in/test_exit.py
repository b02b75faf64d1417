"""A program exits cleanly right after a backward pass, or with its budget still open."""

import json

import pytest
from new_process import run_with

SETUP = """
import os, threading, time
import torch, torch_dtr as dtr
weight = torch.empty(64, device="cuda", requires_grad=True)

def step(hook):
    with dtr.budget("1GiB"):
        result = weight.sin()
        result.register_hook(hook)
        result.sum().backward()
"""

# A pass owns its callbacks, and is freed by whichever thread lets go of it last. On one core, that
# is often autograd's.
SLOW_CLEANUP = """
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
is_cleaning_up, main = threading.Event(), threading.get_ident()

class Callback:
    def __call__(self):
        pass

    def __del__(self):
        if threading.get_ident() != main:
            is_cleaning_up.set()
            time.sleep(0.5)
            print("cleaned up", flush=True)

while not is_cleaning_up.wait(0.01):
    step(lambda _: torch.autograd.Variable._execution_engine.queue_callback(Callback()))
"""

FORK = """
os.environ["TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT"] = "0"  # Else PyTorch's own exit takes 10 s.
step(lambda _: None)
if os.fork():
    print("child's status", os.wait()[1])
"""

NEVER_UNSET = """
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
run = dtr.set_memory_budget("1GiB", log=os.environ["LOG"])
for _ in range(3):
    model(torch.randn(512, 256, device="cuda")).sum().backward()
    optimizer.step()
"""

# The C library then overwrites all that is freed, so that reading it goes wrong every time.
POISON = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def test_the_exit_waits_until_autograds_thread_has_freed_the_pass():
    done = run_with(SETUP + SLOW_CLEANUP)
    assert done.returncode == 0, done.stderr
    assert "cleaned up" in done.stdout


def test_a_forked_child_does_not_look_for_its_parents_thread():
    done = run_with(SETUP + FORK)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "child's status 0\n"


@pytest.mark.parametrize(
    ("ending", "status", "outcome"),
    [("", 0, "complete"), ("model(torch.randn(64, 256, device='cuda')); 1 / 0", 1, "failed")],
)
def test_a_budget_that_is_never_unset_ends_its_log(tmp_path, ending, status, outcome):
    log = tmp_path / "log.jsonl"
    done = run_with(SETUP + NEVER_UNSET + ending, LOG=str(log), **POISON)
    assert done.returncode == status, done.stderr
    assert "torch_dtr" not in done.stderr
    assert json.loads(log.read_text().splitlines()[-1])["OUTCOME"] == outcome
