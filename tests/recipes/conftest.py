"""scripts/check-recipes runs these tests, with the helpers of tests/python on the path."""

import os

os.environ["ACCELERATE_USE_CPU"] = "true"
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that is made.
os.environ["TRITON_INTERPRET"] = "1"  # On the CPU only the interpreter runs Triton's kernels.
