"""Real servers under mixed traffic and `kill -9`. The exit status is 1 if any check failed."""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

import torch
from transformers.utils import logging

from tests.soak.run import soak

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--seed", type=int, default=0, help="fixes the models, the requests and the kills")
parser.add_argument("--replicas", type=int, default=2, help="servers of each of the two models")
parser.add_argument("--json", action="store_true")
options = parser.parse_args()


def stop(*_):
    """Unwinds once, which stops the servers. `timeout` signals twice."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


signal.signal(signal.SIGTERM, stop)
torch.set_num_threads(1)
logging.set_verbosity_error()
logging.disable_progress_bar()
with tempfile.TemporaryDirectory(prefix="trunkline-soak-") as folder:
    tally = soak(Path(folder), options.minutes * 60, options.seed, options.replicas)
print(json.dumps(tally.as_json(), indent=1) if options.json else tally.summary())
sys.exit(bool(tally.faults))
