"""The host tier's memory, pinned in the background so that serving starts at once."""

import contextlib
import ctypes
import logging
import mmap
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.models.caches import PoolShape
from trunkline.records import Slots
from trunkline.runner.runs import runs

logger = logging.getLogger(__name__)

# The driver holds a lock that launches need while it registers a piece, so pieces are small.
_PIECE_BYTES = 128 * 2**20
_PINNING_THREADS = 2


class PinnedPools:
    """KV as [slots, planes, dim] for each device pool, in pieces that become usable one by one."""

    def __init__(self, pools: Sequence[Tensor], slots: int) -> None:
        self._shapes = [PoolShape(pool.shape[0], pool.shape[2], pool.dtype) for pool in pools]
        self._slots = slots
        self._piece_slots = max(1, _PIECE_BYTES // sum(pool[:, 0].nbytes for pool in pools))
        self._pieces: dict[int, list[Tensor]] = {}
        self._unclaimed = OrderedDict.fromkeys(range(-(-slots // self._piece_slots)))
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        weakref.finalize(self, _unpin, self._pieces).atexit = False
        for _ in range(_PINNING_THREADS):
            threading.Thread(target=self._pin_all, name="trunkline-pin").start()

    def request(self, slots: Slots) -> bool:
        """Whether `slots` are usable. Those that are not are pinned next."""
        missing = [at for at in np.unique(slots // self._piece_slots).tolist() if at not in self._pieces]
        if missing and self._failure is not None:
            raise self._failure
        with self._lock:
            for index in reversed(missing):
                if index in self._unclaimed:
                    self._unclaimed.move_to_end(index, last=False)
        return not missing

    def contiguous_parts(self, slots: Slots) -> Iterator[tuple[slice, list[Tensor]]]:
        """The parts of `slots` that are contiguous in memory, each with its KV in every pool."""
        for offset, slot, count in runs(slots, self._piece_slots):
            index, first = divmod(slot, self._piece_slots)
            yield slice(offset, offset + count), [rows[first : first + count] for rows in self._pieces[index]]

    def _pin_all(self) -> None:
        # Not a daemon, under which Python's exit would tear down the driver: it ends between pieces.
        while threading.main_thread().is_alive():
            with self._lock:
                if not self._unclaimed:
                    return
                index, _ = self._unclaimed.popitem(last=False)
            slots = min(self._piece_slots, self._slots - index * self._piece_slots)
            try:
                self._pieces[index] = [_pinned(slots, shape) for shape in self._shapes]
            except (OSError, RuntimeError) as error:
                logger.error("cannot pin host memory; lower --host-cache-ratio: %s", error)
                self._failure = error  # for the engine's thread, which would otherwise wait for ever
                return


def _pinned(slots: int, shape: PoolShape) -> Tensor:
    """Not torch's pinned allocator, which rounds sizes up to powers of two."""
    size = slots * shape.bytes_per_token
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    rows = torch.frombuffer(memory, dtype=shape.dtype).view(slots, shape.planes, shape.dim)
    ctypes.memset(rows.data_ptr(), 0, size)  # takes the page faults outside the driver's lock
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(rows.data_ptr(), size, 0))
    return rows


def _unpin(pieces: dict[int, list[Tensor]]) -> None:
    torch.cuda.synchronize()
    for piece in pieces.values():
        for rows in piece:
            torch.cuda.cudart().cudaHostUnregister(rows.data_ptr())
