"""Drives a model as the runner would, with no engine."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch

from tests.kernels.reference import ReferenceKernels
from tests.tiny import VOCAB_SIZE
from trunkline.kernels.cpu.backend import CpuKernels
from trunkline.kernels.interface import Read, StateUpdate
from trunkline.models.families.table import FAMILIES
from trunkline.models.interface import Batch
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import DummyWeights
from trunkline.runner.loading import stored_weights
from trunkline.sources.folder import FolderSource
from trunkline.sources.gguf.source import GgufSource
from trunkline.sources.opening import open_source

BACK_ENDS = {"reference": ReferenceKernels, "cpu": lambda dtype: CpuKernels(dtype, threads=1)}
LANE = 256  # pool slots for each sequence


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, length).tolist()


def edit_config(folder, **changes):
    """A change to None removes the key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    removed = [name for name, value in changes.items() if value is None]
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed}))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@dataclass
class Piece:
    """tokens[start:end], from state slot `source` to `target`, with its rows in the pool's `lane`."""

    tokens: list[int]
    start: int = 0
    end: int | None = None
    source: int = 0
    target: int = 0
    lane: int = 0
    replay: bool = False
    long_rope: bool = False


class ModelRig:
    def __init__(self, folder, back_end="cpu", *, dummy=False, dtype=torch.float32, quantize=None):
        self.kernels = BACK_ENDS[back_end](dtype)
        source = GgufSource(folder) if Path(folder).is_file() else FolderSource(folder)
        config = source.config(list(FAMILIES))
        weights = DummyWeights(self.kernels.device) if dummy else stored_weights(source, config)
        self.model = FAMILIES[config.family](LayerLoader(config, weights, self.kernels, quantize))
        self.pools = [
            self.kernels.empty_pool(planes, 3 * LANE, dim, dtype)
            for planes, dim, dtype in self.model.pool_shapes
        ]
        self.model.bind(self.pools)
        self.state = self.model.state
        if self.state:
            self.state.allocate(slots=10, step_rows=LANE)
        # Whatever is read before it is written shows in the result.
        for memory in [*self.pools, *(view for slot in range(10) for view in self.views(slot))]:
            memory.fill_(torch.nan)

    def views(self, slot):
        return self.state.views(slot) if self.state else []

    def forward(self, *pieces, output_rows=None, aux_layers=(), wants_logits=False):
        rows, reads, updates, long_rope = [], [], [], []
        for piece in pieces:
            tokens, first_slot = piece.tokens[piece.start : piece.end], piece.lane * LANE
            slots = np.arange(first_slot, first_slot + piece.start + len(tokens), dtype=np.int32)
            reads.append(Read(len(rows), len(tokens), slots, causal=True))
            updates.append(StateUpdate(len(rows), len(tokens), piece.start, piece.source, piece.target))
            long_rope += [piece.long_rope] * len(tokens)
            for token, position in zip(tokens, count(piece.start)):
                rows.append((token, position, -1 if piece.replay else first_slot + position))
        batch = Batch(
            *torch.tensor(rows, dtype=torch.int32).T.contiguous(),
            [
                self.kernels.plan_attention(reads, len(rows), shape.heads)
                for shape in self.model.attention_shapes
            ],
            None if output_rows is None else torch.tensor(output_rows, dtype=torch.int32),
            aux_layers,
            self.state.plan(updates) if self.state else None,
            torch.tensor(long_rope) if any(long_rope) else None,
            wants_logits,
        )
        return self.model.forward(batch)

    def logprobs(self, *pieces, **options):
        """For the rows of one step."""
        return self.model.logits(self.forward(*pieces, **options).hidden).log_softmax(dim=1)


def download(name):
    """The folder of a model from the hub, with its weights."""
    source = open_source(name)
    source.download(source.missing_weights())
    return source.path
