"""The pinned host tier, against the same moves made one at a time."""

import gc

import numpy as np
import pytest
import torch

from tests.gpu.rig import DEVICE, cuda_kernels, needs_card
from trunkline.errors import StartupError
from trunkline.runner.cuda import copier, pinned
from trunkline.tier_jobs import HostCopy

pytestmark = needs_card
SLOTS = 600


@pytest.fixture
def pools(monkeypatch):
    monkeypatch.setattr(copier, "_CHUNK_BYTES", 2**22)
    monkeypatch.setattr(pinned, "_PIECE_BYTES", 3 * 2**21)
    yield [torch.randn(planes, SLOTS, dim, device=DEVICE).half() for planes, dim in [(256, 128), (3, 10)]]
    gc.collect()


def some_slots(rng, count):
    """Runs of ten, in any order."""
    return (rng.permutation(SLOTS // 10)[:, None] * 10 + np.arange(10)).ravel()[:count].astype(np.int32)


def test_copies_that_share_slots_take_effect_in_order(pools):
    torch.cuda.synchronize()
    tier, rng = copier.CudaHostTier(cuda_kernels(torch.float16), pools, SLOTS), np.random.default_rng(0)
    device = [pool.transpose(0, 1).cpu() for pool in pools]
    host = [torch.zeros_like(rows) for rows in device]
    for count in [SLOTS, *rng.integers(1, 300, 59)]:
        copy = HostCopy(count == SLOTS or rng.random() < 0.5, some_slots(rng, count), some_slots(rng, count))
        for device_rows, host_rows in zip(device, host, strict=True):
            if copy.to_host:
                host_rows[copy.host_slots] = device_rows[copy.device_slots]
            else:
                device_rows[copy.device_slots] = host_rows[copy.host_slots]
        tier.submit(copy)
        with torch.cuda.stream(next(tier._lanes[bool(copy.to_host)]).stream):
            torch.cuda._sleep(int(rng.integers(10**8)))  # lets the other lanes overtake, if they may
    while tier.finished() < 60:
        pass
    everything = np.arange(SLOTS, dtype=np.int32)
    for found, *expected in zip(tier.read(everything, everything), device, host, strict=True):
        assert torch.equal(found, torch.cat(expected))


def test_storage_writes_rows(pools):
    torch.cuda.synchronize()
    tier = copier.CudaHostTier(cuda_kernels(torch.float16), pools, 0)
    slots, state = some_slots(np.random.default_rng(0), 333), [rows.normal_() for rows in tier.empty(333)]
    tier.write(slots, state)
    for pool, rows in zip(pools, state, strict=True):
        assert torch.equal(pool[:, slots].transpose(0, 1).cpu(), rows)


def test_a_tier_larger_than_memory_is_refused(pools):
    with pytest.raises(StartupError, match="--host-cache-ratio"):
        copier.CudaHostTier(cuda_kernels(torch.float16), pools, 2**31 - 1)
