"""A program that ends right after its backward pass exits cleanly."""

import subprocess
import sys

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


def run(source):
    return subprocess.run(
        [sys.executable, "-c", SETUP + source],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def test_the_exit_waits_until_autograds_thread_has_freed_the_pass():
    done = run(SLOW_CLEANUP)
    assert done.returncode == 0, done.stderr
    assert "cleaned up" in done.stdout


def test_a_forked_child_does_not_look_for_its_parents_thread():
    done = run(FORK)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "child's status 0\n"
