"""A pretrained model, which is downloaded, trained in far less than its training holds."""

import re
import subprocess
import sys

from examples import larger_than_memory


def test_training_saving_and_resuming(tmp_path):
    """Weights, gradients and moments cannot be recomputed, so this peak shows that they left."""
    command = [sys.executable, larger_than_memory.__file__, tmp_path]
    printed = subprocess.check_output(command, text=True)
    assert "the weights are those of plain PyTorch, to the last bit" in printed
    assert 0 < int(re.search(r"peak: \d+ MiB, or (\d+)%", printed)[1]) <= 35
