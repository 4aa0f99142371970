"""How the disk tier's bookkeeping grows with its files. The KV is tiny, so that moving it hides nothing."""

import tempfile
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.growth.rig import Rig
from trunkline.messages import Flush
from trunkline.records import NamedPin, Namespace, Slots, Tokens
from trunkline.tier_jobs import ChangePin, Erase, Load, Locate, Save, StorageJob
from trunkline.tiers.disk.catalog import footprint
from trunkline.tiers.disk.index import LOG_BYTES
from trunkline.tiers.disk.tier import DiskTier
from trunkline.tiers.segments import SEGMENT_TOKENS

_PROMPT_SEGMENTS = 8
_SLOTS = np.arange(_PROMPT_SEGMENTS * SEGMENT_TOKENS, dtype=np.int32)
_TRIES = 50
_NAMESPACE = Namespace("tenant")


class _Zeros:
    """Implements `KvAccess`."""

    def empty(self, tokens: int) -> list[Tensor]:
        return [torch.zeros(tokens, 1, 4)]

    def read(self, device_slots: Slots, host_slots: Slots) -> list[Tensor]:
        return self.empty(len(device_slots))

    def write(self, device_slots: Slots, state: list[Tensor]) -> None:
        pass


def measure(segments: int) -> dict[str, float]:
    """On a full tier of that many files, in prompts of 1,024 tokens that share nothing."""
    count = max(1, segments // _PROMPT_SEGMENTS)
    prompts = [array("i", (_SLOTS + number).tobytes()) for number in range(count + _TRIES)]
    stored, new = prompts[:count], prompts[count:]
    sample = stored[:: max(1, count // _TRIES)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        open_tier(folder, 2**60).close(map(_save, stored))
        used_bytes = sum(footprint(path.stat().st_size) for path in folder.rglob("*.safetensors"))
        began = time.perf_counter()
        tier = open_tier(folder, used_bytes + LOG_BYTES)
        figures = {"opening the folder, ms": 1000 * (time.perf_counter() - began)}
        jobs: dict[str, Sequence[StorageJob]] = {
            "a look-up, ms": [Locate(_NAMESPACE, tokens) for tokens in sample],
            "a load, ms": [Load(_NAMESPACE, tokens, 0, _SLOTS) for tokens in sample],
            "a save with eviction, ms": [_save(tokens) for tokens in new],
            "a flush of everything, ms": [Erase(_NAMESPACE.tenant, [])],
        }
        figures |= {operation: _milliseconds_each(tier, batch) for operation, batch in jobs.items()}
        tier.close()
    return figures


def flush(segments: int) -> dict[str, float]:
    """Through the engine, whose requests ask the disk for their prompts while the files are erased."""
    with tempfile.TemporaryDirectory() as name:
        prompts = (array("i", (_SLOTS + number).tobytes()) for number in range(segments // _PROMPT_SEGMENTS))
        open_tier(Path(name), 2**60).close(map(_save, prompts))
        rig = Rig(2**12, storage=(tier := open_tier(Path(name), 2**60)))
        rig.serve(rig.text(64))
        for _ in range(_TRIES):  # memory holds one at a time
            rig.engine.handle(rig.request(rig.text(3000), 100))
        longest = rig.longest_step(Flush(0, _NAMESPACE.tenant))
        tier.close()
    return {"a flush's longest step, ms": 1000 * longest}


def library(pins: int) -> dict[str, float]:
    """One change beside that many pins that are kept on disk. Each change is synced."""

    def keeping(number: int) -> ChangePin:
        tokens = array("i", (_SLOTS + number).tobytes())
        pin = NamedPin(_NAMESPACE, str(number), tokens, None, "disk", bytes(4 * len(tokens)))
        return ChangePin(_NAMESPACE.tenant, pin.name, pin, state=_save(tokens))

    with tempfile.TemporaryDirectory() as name:
        tier, new = open_tier(Path(name), 2**60), range(pins, pins + _TRIES)
        _milliseconds_each(tier, list(map(keeping, range(pins))))
        figures = {
            "adding one, ms": _milliseconds_each(tier, list(map(keeping, new))),
            "removing one, ms": _milliseconds_each(tier, [ChangePin(_NAMESPACE.tenant, str(n)) for n in new]),
        }
        tier.close()
    return figures


def open_tier(folder: Path, max_bytes: int) -> DiskTier:
    tier = DiskTier(folder, max_bytes, b"model", _Zeros())
    tier.paced = False
    return tier


def _save(tokens: Tokens) -> Save:
    return Save(_NAMESPACE, tokens, _SLOTS, _SLOTS[:0])


def _milliseconds_each(tier: DiskTier, jobs: Sequence[StorageJob]) -> float:
    began, left = time.perf_counter(), len(jobs)
    for job in jobs:
        tier.submit(job)
    while left := left - len(tier.collect()):
        time.sleep(0.001)
    return 1000 * (time.perf_counter() - began) / len(jobs)
