"""The host tier's memory, and copies to and from it."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from trunkline.records import Slots
from trunkline.runner.runner import Runner
from trunkline.runner.runs import runs
from trunkline.tier_jobs import HostCopy


class HostTier:
    """A `HostCopier` on a thread, and the `KvAccess` that storage reads and writes through."""

    def __init__(self, runner: Runner, slots: int) -> None:
        self._pools = runner.pools
        self._kernels = runner.kernels
        self._host_pools = self.empty(slots)
        self._thread = ThreadPoolExecutor(1, "trunkline-copy")
        self._copies: deque[Future[None]] = deque()
        self._finished = 0

    def submit(self, copy: HostCopy) -> None:
        self._copies.append(self._thread.submit(self._copy, copy))

    def finished(self) -> int:
        while self._copies and self._copies[0].done():
            self._copies.popleft().result()
            self._finished += 1
        return self._finished

    def empty(self, tokens: int) -> list[Tensor]:
        return [torch.empty((tokens, pool.shape[0], pool.shape[2]), dtype=pool.dtype) for pool in self._pools]

    def read(self, device_slots: Slots, host_slots: Slots) -> list[Tensor]:
        split = len(device_slots)
        state = self.empty(split + len(host_slots))
        for pool, host_pool, kv in zip(self._pools, self._host_pools, state, strict=True):
            self._kernels.gather_slots(pool, torch.from_numpy(device_slots), kv[:split])
            torch.index_select(host_pool, 0, torch.from_numpy(host_slots), out=kv[split:])
        return state

    def write(self, device_slots: Slots, state: list[Tensor]) -> None:
        for pool, kv in zip(self._pools, state, strict=True):
            self._kernels.scatter_slots(pool, torch.from_numpy(device_slots), kv)

    def _copy(self, copy: HostCopy) -> None:
        move = self._kernels.gather_slots if copy.to_host else self._kernels.scatter_slots
        device_slots = torch.from_numpy(copy.device_slots)
        for offset, host_slot, count in runs(copy.host_slots):
            for pool, host_pool in zip(self._pools, self._host_pools, strict=True):
                move(pool, device_slots[offset : offset + count], host_pool[host_slot : host_slot + count])


def open_host_tier(runner: Runner, slots: int) -> HostTier:
    return runner.own_host_tier(slots) or HostTier(runner, slots)
