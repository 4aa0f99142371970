"""Moves KV between the device's pools and host memory, on streams beside the compute.

A copy is cut into chunks. Each passes through a lane's buffer on the device: a short kernel gathers or
scatters it, and the copy engine, which takes no processors from the model, carries it over the link.
Each direction has two lanes, so that the link stays busy while a kernel waits for its turn.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.records import Slots
from trunkline.runner.cuda.pinned import PinnedPools
from trunkline.runner.machine import available_memory_bytes
from trunkline.tier_jobs import HostCopy

_CHUNK_BYTES = 64 * 2**20
STAGING_BYTES = 5 * _CHUNK_BYTES  # two lanes each way, and one for storage


class _Lane(NamedTuple):
    stream: torch.cuda.Stream
    buffers: list[Tensor]


class LastUsers:
    """Which chunk last touched each slot of the two tiers. Chunks are numbered from 1."""

    def __init__(self, device_slots: int, host_slots: int) -> None:
        self._device = np.zeros(device_slots, np.int64)
        self._host = np.zeros(host_slots, np.int64)

    def succeed(self, chunk: int, device_slots: Slots, host_slots: Slots) -> set[int]:
        """Records a chunk, and returns the earlier ones that must end before it starts."""
        earlier = {*self._device[device_slots].tolist(), *self._host[host_slots].tolist()}
        self._device[device_slots] = self._host[host_slots] = chunk
        return earlier - {0}


class CudaHostTier:
    """The engine's `HostCopier`, and the `KvAccess` that storage reads and writes through."""

    def __init__(self, kernels: CudaKernels, pools: Sequence[Tensor], slots: int) -> None:
        bytes_per_token = sum(pool[:, 0].nbytes for pool in pools)
        if slots * bytes_per_token > (spare := available_memory_bytes()):
            raise StartupError(
                f"a host tier of {slots * bytes_per_token / 2**30:.1f} GiB does not fit in the "
                f"{spare / 2**30:.1f} GiB of free memory: lower --host-cache-ratio"
            )
        self._kernels = kernels
        self._pools = pools
        self._chunk_tokens = max(1, _CHUNK_BYTES // bytes_per_token)
        self._lanes = {to_host: cycle([self._lane(), self._lane()]) for to_host in (True, False)}
        self._storage_lane = self._lane()
        self._storage_lock = threading.Lock()
        self._last_users = LastUsers(pools[0].shape[1], slots)
        self._unissued: deque[HostCopy] = deque()  # the first waits for its host slots to be pinned
        self._chunks_issued = 0
        self._running_chunks: dict[int, torch.cuda.Event] = {}
        self._running_copies: deque[deque[int]] = deque()  # each as its unfinished chunks
        self._finished = 0
        nowhere = np.zeros(1, np.int32)
        self.write(nowhere, self.read(nowhere, nowhere[:0]))  # compiles both kernels
        self._host = PinnedPools(pools, slots)

    def submit(self, copy: HostCopy) -> None:
        self._unissued.append(copy)
        self._issue()

    def finished(self) -> int:
        self._issue()
        while self._running_copies:
            chunks = self._running_copies[0]
            while chunks and self._running_chunks[chunks[0]].query():
                del self._running_chunks[chunks.popleft()]
            if chunks:
                break
            self._running_copies.popleft()
            self._finished += 1
        return self._finished

    def empty(self, tokens: int) -> list[Tensor]:
        return self._empty(tokens, torch.device("cpu"))

    def read(self, device_slots: Slots, host_slots: Slots) -> list[Tensor]:
        state = self.empty(len(device_slots) + len(host_slots))
        for part in self._chunks(len(device_slots)):
            with self._storage_lock, torch.cuda.stream(self._storage_lane.stream):
                buffers = self._gather(device_slots[part], self._storage_lane)
                for rows, buffer in zip(state, buffers, strict=True):
                    rows[part].copy_(buffer)
        if len(host_slots):
            for part, host_parts in self._host.contiguous_parts(host_slots):
                for rows, host_rows in zip(state, host_parts, strict=True):
                    rows[len(device_slots) :][part].copy_(host_rows)
        return state

    def write(self, device_slots: Slots, state: list[Tensor]) -> None:
        for part in self._chunks(len(device_slots)):
            with self._storage_lock, torch.cuda.stream(self._storage_lane.stream):
                for rows, buffer in zip(state, self._storage_lane.buffers, strict=True):
                    buffer[: part.stop - part.start].copy_(rows[part])
                self._scatter(device_slots[part], self._storage_lane)
        self._storage_lane.stream.synchronize()

    def _issue(self) -> None:
        while self._unissued and self._host.request(self._unissued[0].host_slots):
            copy = self._unissued.popleft()
            chunks = (
                self._issue_chunk(copy.to_host, copy.device_slots[part], copy.host_slots[part])
                for part in self._chunks(len(copy.device_slots))
            )
            self._running_copies.append(deque(chunks))

    def _issue_chunk(self, to_host: bool, device_slots: Slots, host_slots: Slots) -> int:
        self._chunks_issued += 1
        chunk, lane = self._chunks_issued, next(self._lanes[to_host])
        for earlier in self._last_users.succeed(chunk, device_slots, host_slots):
            if earlier in self._running_chunks:
                lane.stream.wait_event(self._running_chunks[earlier])
        with torch.cuda.stream(lane.stream):
            if to_host:
                self._gather(device_slots, lane)
            for part, host_parts in self._host.contiguous_parts(host_slots):
                for host_rows, buffer in zip(host_parts, lane.buffers, strict=True):
                    source, target = (buffer[part], host_rows) if to_host else (host_rows, buffer[part])
                    target.copy_(source, non_blocking=True)
            if not to_host:
                self._scatter(device_slots, lane)
        self._running_chunks[chunk] = lane.stream.record_event()
        return chunk

    def _gather(self, slots: Slots, lane: _Lane) -> list[Tensor]:
        uploaded = self._kernels.upload(slots)
        for pool, buffer in zip(self._pools, lane.buffers, strict=True):
            self._kernels.gather_slots(pool, uploaded, buffer)
        return [buffer[: len(slots)] for buffer in lane.buffers]

    def _scatter(self, slots: Slots, lane: _Lane) -> None:
        uploaded = self._kernels.upload(slots)
        for pool, buffer in zip(self._pools, lane.buffers, strict=True):
            self._kernels.scatter_slots(pool, uploaded, buffer)

    def _chunks(self, tokens: int) -> Iterator[slice]:
        for start in range(0, tokens, self._chunk_tokens):
            yield slice(start, min(start + self._chunk_tokens, tokens))

    def _lane(self) -> _Lane:
        # Urgent, or its short kernels would queue behind the whole of a matmul.
        stream = torch.cuda.Stream(priority=-1)
        with torch.cuda.stream(stream):
            return _Lane(stream, self._empty(self._chunk_tokens, self._kernels.device))

    def _empty(self, tokens: int, device: torch.device) -> list[Tensor]:
        return [pool.new_empty((tokens, pool.shape[0], pool.shape[2]), device=device) for pool in self._pools]
