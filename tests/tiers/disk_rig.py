"""A disk tier over plain tensors, whose rows are a known function of the namespace and the prefix."""

import random
import threading
import time
import zlib
from array import array

import numpy as np
import torch

from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import ChangePin, Erase, KeptPrefix, Load, Save
from trunkline.tiers.disk.tier import DiskTier
from trunkline.tiers.segments import SEGMENT_TOKENS

SEGMENT = SEGMENT_TOKENS
SHAPES = [((4, 64), torch.float32), ((1, 6), torch.bfloat16)]
SEGMENT_BYTES = 140 * 1024  # about what the tier charges for a whole segment of those shapes
HOME = Namespace()
SLOTS = 40 * SEGMENT


def text(seed, length):
    """Different seeds share not even their first token."""
    return [1_000_000 + seed, *random.Random(seed).choices(range(50_000), k=length - 1)]


def true_state(namespace, tokens):
    value, values = zlib.crc32(repr(namespace).encode()), []
    for token in tokens:
        value = zlib.crc32(token.to_bytes(4, "little", signed=True), value)
        values.append(value)
    state = []
    for shape, dtype in SHAPES:
        rows = np.outer(np.array(values, np.int64), np.arange(1, np.prod(shape) + 1)) % 251
        state.append(torch.tensor(rows).view(len(tokens), *shape).to(dtype))
    return state


def pinning(pin):
    return ChangePin(pin.namespace.tenant, pin.name, pin)


def named_pins(tier):
    return [stored.pin for stored in tier._store.stored_pins() if stored.pin]


def until(condition):
    while not condition():
        time.sleep(0.001)


class PlainRows:
    def __init__(self):
        self.device = self.empty(2 * SLOTS)  # saves use the first half and loads the second
        self.host = self.empty(SLOTS)
        self.tokens_read = 0
        self.may_read = threading.Event()
        self.may_read.set()

    def empty(self, tokens):
        return [torch.empty(tokens, *shape, dtype=dtype) for shape, dtype in SHAPES]

    def read(self, device_slots, host_slots):
        self.tokens_read += len(device_slots) + len(host_slots)
        self.may_read.wait()
        pools = zip(self.device, self.host, strict=True)
        return [torch.cat([device[device_slots], host[host_slots]]) for device, host in pools]

    def write(self, device_slots, state):
        for pool, rows in zip(self.device, state, strict=True):
            pool[device_slots] = rows


class Rig:
    def __init__(self, folder, max_bytes=2**30, fingerprint=b"model"):
        self.folder = folder
        self.rows = PlainRows()
        self.options = {"max_bytes": max_bytes, "fingerprint": fingerprint}
        self.tier = DiskTier(folder, kv=self.rows, **self.options)
        self.ended = {}

    def restart(self, between=lambda: None, **options):
        self.tier.close()
        between()
        self.options |= options
        self.tier = DiskTier(self.folder, kv=self.rows, **self.options)

    def has_ended(self, job):
        for result in self.tier.collect():
            assert result.job not in self.ended
            self.ended[result.job] = result
        return job in self.ended

    def wait(self, job):
        until(lambda: self.has_ended(job))
        return self.ended[job]

    def start_save(self, tokens, namespace=HOME, on_host=0, first_slot=0):
        slots = first_slot + np.random.default_rng(0).permutation(len(tokens)).astype(np.int32)
        split = len(tokens) - on_host
        state = true_state(namespace, tokens)
        for device, host, rows in zip(self.rows.device, self.rows.host, state, strict=True):
            device[slots[:split]] = rows[:split]
            host[slots[split:]] = rows[split:]
        job = Save(namespace, array("i", tokens), slots[:split], slots[split:])
        self.tier.submit(job)
        return job

    def save(self, tokens, namespace=HOME, on_host=0):
        self.wait(self.start_save(tokens, namespace, on_host))

    def start_load(self, tokens, namespace=HOME, start=0, room=None):
        count = len(tokens) - start if room is None else room
        slots = SLOTS + np.random.default_rng(1).permutation(count).astype(np.int32)
        for pool in self.rows.device:
            pool[SLOTS:] = -1
        job = Load(namespace, array("i", tokens), start, slots)
        self.tier.submit(job)
        return job

    def finish_load(self, job):
        """The tokens filled, having checked that their rows are right and that no others were written."""
        filled = self.wait(job).end - job.start
        state = true_state(job.namespace, job.tokens[: job.start + filled])
        for pool, rows in zip(self.rows.device, state, strict=True):
            assert torch.equal(pool[job.slots[:filled]], rows[job.start :])
            assert (pool[job.slots[filled:]] == -1).all()
        return filled

    def load(self, tokens, namespace=HOME, start=0, room=None):
        return self.finish_load(self.start_load(tokens, namespace, start, room))

    def start_erase(self, tenant="", keep=()):
        job = Erase(tenant, [KeptPrefix(namespace, [array("i", tokens)]) for namespace, tokens in keep])
        self.tier.submit(job)
        return job

    def erase(self, tenant="", keep=()):
        self.wait(self.start_erase(tenant, keep))

    def pin(self, *prefixes, namespace=HOME):
        pins = [NamedPin(namespace, f"pin {n}", array("i", ids), None) for n, ids in enumerate(prefixes)]
        for change in [ChangePin(namespace.tenant, None), *map(pinning, pins)]:
            assert self.change(change) is None
        return pins

    def change(self, job):
        """Why it was refused, or None."""
        self.tier.submit(job)
        return self.wait(job).refusal

    def named_pins(self):
        return named_pins(self.tier)

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def payloads(self):
        return sorted(self.folder.rglob("*.safetensors"))

    def payload_with(self, tokens):
        [path] = [path for path in self.payloads() if array("i", tokens).tobytes() in path.read_bytes()]
        return path

    def index(self):
        [path] = self.folder.rglob("index.sqlite")
        return path

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.files())

    def shows(self, tokens):
        """Whether these ids appear in any file, in free pages and logs too."""
        return any(array("i", tokens).tobytes() in path.read_bytes() for path in self.files())
