"""A model and tiers made of integers, which do their work at random moments before they report it.

A row is a hash of every token up to its own, and a sampled token depends on every row that was read. So
one wrong, stale or early row anywhere changes the answer.
"""

import math
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from trunkline.errors import GrammarError
from trunkline.plan import NOT_FINITE, StepResult, awaited_token
from trunkline.records import CHECKPOINT, Score, key_of_pin, with_checkpoint
from trunkline.speculation.sizing import FixedSizer
from trunkline.tier_jobs import (
    CheckpointsWanted,
    CheckRoom,
    Claim,
    Divergence,
    Erase,
    Load,
    Locate,
    PinJob,
    ReadResult,
    RecordPins,
    Save,
    StoredPin,
    WriteResult,
    hash_of_name,
)

VOCABULARY = 3  # small, so that outputs often run into each other and into prompts
POISON = 99  # a prompt token that makes the logits NaN


class InjectedError(Exception):
    """A fault that a test has caused."""


def next_row(previous, token):
    return -1 if previous == -1 or token == POISON else hash((previous, token)) % 2**40


def rows_of(tokens):
    rows = [0]
    for token in tokens:
        rows.append(next_row(rows[-1], token))
    return rows[1:]


def checkpoint_rows(state, size):
    return [state := next_row(state, CHECKPOINT) for _ in range(size)]


def choose(rows, sample):
    if -1 in rows:
        return NOT_FINITE
    chance = sample.uniform if sample.sampling.temperature else 0
    allowed = sample.mask or range(VOCABULARY)
    return allowed[hash((tuple(rows), chance, tuple(sample.history or ()))) % len(allowed)]


def fake_mask(sampling, output):
    """The tokens allowed. A grammar is the length of output at which it fails."""
    if len(output) >= int(sampling.grammar):
        raise GrammarError("it has outgrown its limits")
    return bytes(token for token in range(VOCABULARY) if token != hash(tuple(output)) % VOCABULARY)


def fake_score(rows, token):
    return Score(float(hash((tuple(rows), token)) % 1000), [])


def _copy(span):
    """A real runner too has read all this by the time that `launch` returns."""
    samples = [replace(sample) for sample in span.samples]
    return replace(span, slots=span.slots.copy(), tokens=span.tokens[:], samples=samples)


class FakeMasker:
    """Some masks come steps late."""

    def __init__(self, random):
        self.open_requests = set()
        self._random, self._queue = random, deque()

    def masks(self, queries):
        self.open_requests |= {query.request_id for query in queries}
        asked = [(query, Future()) for query in queries]
        self._queue += asked
        self.work()
        return [mask for _, mask in asked]

    def forget(self, request_id):
        self.open_requests.discard(request_id)

    def work(self):
        while self._queue and self._random.random() < 0.8:
            query, mask = self._queue.popleft()
            if mask.set_running_or_notify_cancel():
                try:
                    mask.set_result(fake_mask(query.sampling, query.output))
                except GrammarError as error:
                    mask.set_exception(error.with_traceback(None))


class FakeRunner:
    def __init__(self, random, slots, lookahead, slow=False, long_rope_after=None):
        self.lookahead = lookahead
        self.masker = FakeMasker(random)
        self._long_rope_after = long_rope_after or math.inf
        self.slow = slow or lookahead  # whether steps end some time after they are launched
        self.on_cpu = not lookahead
        self.pool = np.full(slots, 7, np.int64)
        self.fault_rate = 0  # of steps that raise, having written nonsense
        self.tokens_run = 0
        self.steps = []
        self.random = random
        self._queue = deque()
        self._previous = []
        self.states = {}  # by working slot: the row of the last token that it has seen
        self.model = SimpleNamespace(state=self)
        self._last_spans = []
        self.slots_in_copies = set  # the world replaces it with its copier's
        self.slots_in_loads = set  # and this with its storage's

    def accept(self, updates):
        """A span's first row is given out as its index."""
        for update in updates:
            span = self._last_spans[update.first_row]
            assert span.state.tentative
            assert (update.position, update.source) == (span.start, span.state.slot)
            self.states[update.target] = int(self.pool[span.slots[span.start + update.rows - 1]])

    def launch(self, spans):
        self.steps.append([(span.start, span.end) for span in spans])
        if copying := self.slots_in_copies():
            used = [span.slots for span in spans]
            used += [slots for span in spans if span.state for _, slots in span.state.checkpoints]
            assert all(map(copying.isdisjoint, used)), "a step uses a slot whose copy has not finished"
        if loading := self.slots_in_loads():
            written = (span.slots[span.write_from :] for span in spans)
            assert all(map(loading.isdisjoint, written)), "a step writes a slot that a load is filling"
        if self.fault_rate and self.random.random() < self.fault_rate:
            self._fail(spans)
        outputs = FakeOutputs(self, [_copy(span) for span in spans])
        self._queue.append(outputs)
        if not self.slow or self.random.random() < 0.3:
            self.work()
        return outputs

    def finish_deferred_writes(self):
        pass

    def work(self):
        if self._queue:
            outputs = self._queue.popleft()
            outputs.value = self._run(outputs.spans)

    def _fail(self, spans):
        for span in spans:
            self.pool[span.slots[span.write_from :]] = 5
            if span.state:
                self.states[span.state.slot] = 5
                for _, slots in span.state.checkpoints:
                    self.pool[slots] = 5
        raise InjectedError

    def _resolve(self, tokens):
        return [token if token >= 0 else self._previous[awaited_token(token)] for token in tokens]

    def _fetch_states(self, spans):
        for span in spans:
            use, right = span.state, int(self.pool[span.slots[span.start - 1]])
            if isinstance(use.source, int):
                self.states[use.slot] = self.states[use.source]
            elif use.source is not None:
                assert self.pool[use.source].tolist() == checkpoint_rows(right, len(use.source))
                self.states[use.slot] = right

    def _run(self, spans):
        written = [slot for span in spans for slot in span.slots[span.write_from :]]
        taken = [slots for span in spans if span.state for _, slots in span.state.checkpoints]
        written += [slot for slots in taken for slot in slots]
        self._last_spans = spans
        self._fetch_states([span for span in spans if span.state and span.start])
        assert len(written) == len(set(written)), "two spans write one slot"
        result = StepResult([])
        for index, span in enumerate(spans):
            assert len(span.slots) == span.end
            if span.state and span.start:
                right = self.pool[span.slots[span.start - 1]]
                assert self.states[span.state.slot] == right, "a span continues another prefix's state"
            self.tokens_run += len(span.tokens)
            for position, token in enumerate(self._resolve(span.tokens), span.start):
                row = next_row(int(self.pool[span.slots[position - 1]]) if position else 0, token)
                if position >= span.write_from:
                    self.pool[span.slots[position]] = row
                assert self.pool[span.slots[position]] == row, "a replayed position has another row"
            rows = self.pool[span.slots].tolist()
            for sample in span.samples:
                # A pin that is restored keeps the factors of the longer prompt that it came from.
                if sample.sampling.max_tokens:
                    assert span.long_rope == (span.end - sample.back > self._long_rope_after)
                history = sample.history and self._resolve(sample.history)
                result.tokens.append(
                    choose(rows[: len(rows) - sample.back], replace(sample, history=history))
                )
            for position, slots in span.state.checkpoints if span.state else ():
                assert span.start <= position <= span.end
                self.pool[slots] = checkpoint_rows(rows[position - 1], len(slots))
            if span.state and not span.state.tentative:
                self.states[span.state.slot] = rows[-1]
            if span.score_targets:
                targets = enumerate(span.score_targets, span.start + 1)
                result.span_scores[index] = [fake_score(rows[:end], token) for end, token in targets]
        self._previous = result.tokens or self._previous
        return result


class PausingSizer(FixedSizer):
    """After some steps it wants no drafts, so that the next is planned as without speculation."""

    def __init__(self, random, draft_tokens):
        super().__init__(draft_tokens)
        self._random = random

    def wants_drafts_after(self, step):
        return self._random.random() < 0.7


class FakeDrafter:
    """Random trees. The vocabulary is small enough for many draft tokens to be right."""

    def __init__(self, random, pool):
        self._random, self._pool = random, pool

    def before_step(self, spans, is_crowded):
        pass

    def after_step(self, spans, trace):
        pass

    def finish_deferred_writes(self):
        pass

    def grow(self, drafts):
        for draft in drafts:
            self._pool[draft.slots] = 6
            parents, draft.frontier = draft.frontier[:2], []
            for parent in parents:
                for token in self._random.sample(range(VOCABULARY), self._random.randint(0, VOCABULARY)):
                    draft.frontier.append(draft.add(parent, token, self._random.random()))


class FakeOutputs:
    def __init__(self, runner, spans):
        self.trace = SimpleNamespace(layout=SimpleNamespace(first_rows=range(len(spans))))
        self.runner, self.spans, self.value = runner, spans, None

    def ready(self):
        if self.value is None and self.runner.random.random() < 0.5:
            self.runner.work()
        return self.value is not None

    def await_later_work(self):
        pass

    def result(self):
        return self.value


class FakeCopier:
    def __init__(self, random, device_pool, slots, speed):
        self.device_pool, self.pool = device_pool, np.full(slots, 8, np.int64)
        self.speed = speed
        self._random, self._queue, self._finished = random, deque(), 0

    def submit(self, copy):
        self._queue.append(copy)
        self.finished()

    def busy_slots(self):
        return {slot for copy in self._queue for slot in copy.device_slots.tolist()}

    def finished(self):
        while self._queue and self._random.random() < self.speed:
            copy = self._queue.popleft()
            if copy.to_host:
                self.pool[copy.host_slots] = self.device_pool[copy.device_slots]
            else:
                self.device_pool[copy.device_slots] = self.pool[copy.host_slots]
            self._finished += 1
        return self._finished


class FakeStorage:
    """`rows` and `pins` can be handed to a later engine, as a disk is.

    While its `fault` is "full" it takes no write. While it is "unreadable", as a locked index or a store that
    is away would be, it does nothing at all.
    """

    def __init__(self, random, copier, speed, failure_rate, rows=None, pins=()):
        self.rows = {} if rows is None else rows
        self.fault = None
        self.holds_pin_jobs = False
        self.pin_tokens = 40  # the room that it has for them
        self.pins_ever_stored = []
        self._pins = {key_of_pin(pin): pin for pin in pins}
        self._has_found_pins = True
        self._owed = []  # erases and records that a fault has put off
        self._pin_jobs = deque()
        self.compute_rate = 0.0
        self.checkpoint_tokens = 0
        self._closing = False
        self.has_peers = False
        self.claims = []  # granted, and not yet released
        self.seen = Counter()
        self._random, self._copier, self._speed, self.failure_rate = random, copier, speed, failure_rate
        self._queue = deque()

    @property
    def pins(self):
        return list(self._pins.values())

    @property
    def is_behind(self):
        """Whether its pins may differ from the engine's."""
        return bool(self._pin_jobs or self._owed or self._has_found_pins)

    def busy_slots(self):
        return {slot for job in self._queue if isinstance(job, Load) for slot in job.slots.tolist()}

    def submit(self, job):
        (self._pin_jobs if isinstance(job, PinJob) else self._queue).append(job)

    def collect(self):
        ended = []
        self._catch_up()
        while self._pin_jobs and not self.holds_pin_jobs and self._random.random() < self._speed:
            ended.append(self._do_pins(self._pin_jobs.popleft()))
        if self._pin_jobs and any(isinstance(job, Erase) for job in self._queue):  # it never overtakes them
            return ended
        while self._queue and self._random.random() < self._speed:
            result = self._do(self._queue.popleft())
            is_for_peers = self.has_peers and isinstance(result, ReadResult)
            ended.append(self._answer_for_peers(result) if is_for_peers else result)
        for claim in self.claims[-3:]:
            if self._random.random() < 0.1:
                ended.append(CheckpointsWanted(claim, [self._random.randint(0, claim.end)]))
        return ended

    def release(self, claim):
        self.claims.remove(claim)

    def expedite_saves(self):
        pass

    def found_pins(self):
        if self.fault == "unreadable" or self._pin_jobs or self._owed or not self._has_found_pins:
            return []
        self._has_found_pins = False
        return [StoredPin(pin.namespace.tenant, hash_of_name(pin.name), 0, pin) for pin in self.pins]

    def close(self, last):
        self._catch_up()
        self._closing = True  # it is then given all that is cached, also what no logits have checked
        self._queue += last
        while self._queue:
            self._do(self._queue.popleft())

    def _answer_for_peers(self, result):
        """A peer may be at work, and may get somewhere before the next look."""
        job = result.job
        result = result._replace(shared=self._random.randint(0, result.end - job.start))
        if job.may_claim and self._random.random() < 0.4:
            result = result._replace(peer_is_computing=True)
            self.seen["waits"] += 1
            tokens = job.tokens[: self._random.randint(0, len(job.tokens))].tolist()
            tokens += [CHECKPOINT] * self.checkpoint_tokens * bool(tokens)
            for end, row in enumerate(rows_of(tokens) if POISON not in tokens else (), 1):
                self.rows[job.namespace, tuple(tokens[:end])] = row
        elif job.may_claim and self._random.random() < 0.7:
            self.claims.append(Claim(self._random.randint(1, len(job.tokens))))
            result = result._replace(claim=self.claims[-1])
        return result

    def _catch_up(self):
        while self._owed and not self.fault:
            job = self._owed.pop(0)
            self._do(job) if isinstance(job, Erase) else self._do_pins(job)

    def _do_pins(self, job):
        if isinstance(job, RecordPins):
            if self.fault:
                self._owed.append(job)
            else:
                self._pins = {key: pin for key, pin in (self._pins | job.pins).items() if pin}
        elif self.fault:
            self.seen[f"pin changes refused, {self.fault}"] += 1
            return WriteResult(job, self.fault)
        elif job.pin and not self._has_room_for(job.pin):
            self.seen["pins without room on disk"] += 1
            return WriteResult(job, "no room", is_full=True)
        elif isinstance(job, CheckRoom):
            pass
        elif job.pin:
            if job.pin.keep == "disk":
                self._store_state(job.pin, job.state)
            self._pins[key_of_pin(job.pin)] = job.pin
            self.pins_ever_stored.append(job.pin)
        else:
            return WriteResult(
                job, removed=[self._pins.pop(key) for key in list(self._pins) if job.covers(key)]
            )
        return WriteResult(job)

    def _has_room_for(self, pin):
        others = [each for key, each in self._pins.items() if key != key_of_pin(pin)]
        return pin.keep == "device" or sum(len(each.tokens) for each in (pin, *others)) <= self.pin_tokens

    def _store_state(self, pin, state):
        assert state.tokens == with_checkpoint(pin.tokens, self.checkpoint_tokens)
        rows = list(self._copier.device_pool[state.device_slots])
        assert rows == rows_of(state.tokens), "a pin was stored with wrong or unfinished rows"
        self.rows |= {(pin.namespace, tuple(state.tokens[:end])): row for end, row in enumerate(rows, 1)}
        self.seen["pins kept on disk" + " with state" * bool(self.checkpoint_tokens)] += 1

    def _do(self, job):
        if isinstance(job, Erase):
            if self.fault:
                self._owed.append(job)
                return WriteResult(job, self.fault)
            keep = [(each.namespace, each.tokens) for each in (*job.keep, *self.pins)]
            kept = {(space, tuple(tokens[: n + 1])) for space, tokens in keep for n in range(len(tokens))}
            for key in [key for key in self.rows if key[0].tenant == job.tenant and key not in kept]:
                del self.rows[key]
            return WriteResult(job)
        if self.fault == "unreadable" and not isinstance(job, Save):
            return ReadResult(job, job.start)
        keys = [(job.namespace, tuple(job.tokens[: n + 1])) for n in range(len(job.tokens))]
        if isinstance(job, Locate):
            ending = (CHECKPOINT,) * self.checkpoint_tokens
            starts = [len(tokens) for space, tokens in keys if (space, tokens + ending) in self.rows]
            matched = sum(key in self.rows for key in keys)
            return ReadResult(job, max([job.start, *starts]), divergence=Divergence(matched))
        fails = self._random.random() < self.failure_rate
        if isinstance(job, Save):
            rows = [*self._copier.device_pool[job.device_slots], *self._copier.pool[job.host_slots]]
            assert rows == rows_of(job.tokens), "wrong or unfinished rows were saved"
            assert (
                job.claim in self.claims if job.claim else self._closing or job.in_progress or -1 not in rows
            )
            self.seen["early saves" if job.claim else "saves of a pin's progress"] += job.in_progress
            fails |= -1 in rows or bool(self.fault)
            self.rows.update(() if fails else zip(keys, rows, strict=True))
            return WriteResult(job)
        assert isinstance(job, Load)
        self._copier.device_pool[job.slots] = 9  # a load may leave anything past what it reports
        filled = 0
        for key in keys[job.start :]:
            if key not in self.rows or (fails and self._random.random() < 0.2):
                break
            self._copier.device_pool[job.slots[filled]] = self.rows[key]
            filled += 1
        return ReadResult(job, job.start + filled)
