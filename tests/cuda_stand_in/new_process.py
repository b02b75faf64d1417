"""Runs Python source in a new process, which is on the stand-in too."""

import os
import subprocess
import sys


def run_with(source, **environment):
    return subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
