"""The kernel interface in Triton. Nothing is specialized on a step's sizes, so warming up is finite."""

import os

# Triton 3.9 warns unless told whether to fuse multiplies with adds, and 3.10 would stop doing it.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
