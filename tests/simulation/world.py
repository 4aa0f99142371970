"""The real engine, scheduler and cache around the fakes, with every answer checked."""

from array import array
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

from tests.simulation.audit import audit
from tests.simulation.fakes import (
    POISON,
    FakeCopier,
    FakeDrafter,
    FakeRunner,
    FakeStorage,
    InjectedError,
    PausingSizer,
    choose,
    fake_mask,
    fake_score,
    rows_of,
)
from trunkline.cache.eviction.interface import Lru
from trunkline.cache.placement import host_pool_slots
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.engine.engine import Engine
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.messages import (
    Abort,
    Failed,
    Flush,
    Generated,
    Pins,
    Prefilled,
    Progress,
    ReadAheadRequest,
    Submit,
    Unpin,
)
from trunkline.plan import SampleRequest, StepBudget
from trunkline.records import Namespace, Sampling, key_of_pin
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import ScheduledRequest, in_its_namespace
from trunkline.speculation.speculator import Speculator


@dataclass
class Call:
    submit: Submit
    outputs: list
    progress: list = field(default_factory=list)
    finished: set = field(default_factory=set)
    cache: object = None
    miss: object = None
    failure: str | None = None
    epoch: int = 0
    flushed: bool = False
    first_token_step: int | None = None

    @property
    def done(self):
        return bool(self.failure) or len(self.finished) == self.submit.choices


def answer_without_cache(submit, choice):
    request, tokens, output = ScheduledRequest(submit, 0), list(submit.prompt), []
    request.sequences.clear()  # a cycle, which would be taken for one that the scheduler left
    while len(output) < submit.sampling.max_tokens and not submit.sampling.stop_tokens & set(output[-1:]):
        history = tokens + output if submit.sampling.penalized else None
        sample = SampleRequest(submit.sampling, request.uniform(choice, len(output)), history)
        if submit.sampling.grammar:
            if len(output) == int(submit.sampling.grammar):
                break
            sample.mask = fake_mask(submit.sampling, output)
        output.append(choose(rows_of(tokens + output), sample))
    return output


class World:
    def __init__(
        self,
        seed=0,
        *,
        device=1000,
        host=0,
        page_size=1,
        pin_tokens=0,
        budget=(32, 8),
        lookahead=0,
        storage=None,
        speed=1.0,
        failure_rate=0.0,
        policy=Lru,
        drafts=None,
        states=None,
        storage_fault=None,
        long_rope_after=None,
        row_seconds=0.0,
    ):
        """`storage` is True for an empty one, or an earlier world's to go on with."""
        random = Random(seed)
        self.now = 0.0
        self.row_seconds = row_seconds
        self._long_rope_after = long_rope_after
        self.cache = PrefixCache(
            policy(),
            lambda: self.now,
            device_tokens=device,
            host_tokens=host,
            page_size=page_size,
            pin_tokens=pin_tokens,
            checkpoint_tokens=states.checkpoint_tokens if states else 0,
        )
        self.runner = FakeRunner(random, device, 0 if states else lookahead, lookahead, long_rope_after)
        self.copier = FakeCopier(random, self.runner.pool, host_pool_slots(host), speed)
        self.runner.slots_in_copies = self.copier.busy_slots
        kept = (storage.rows, storage.pins) if isinstance(storage, FakeStorage) else ()
        self.storage = FakeStorage(random, self.copier, speed, failure_rate, *kept) if storage else None
        if self.storage:
            self.storage.checkpoint_tokens = self.cache.checkpoint_tokens
            self.storage.fault = storage_fault
            self.runner.slots_in_loads = self.storage.busy_slots
        scheduler = Scheduler(
            self.cache,
            StepBudget(*budget),
            has_storage=bool(storage),
            tenants=2,
            drafts=drafts,
            states=states,
            masker=self.runner.masker,
            long_rope_after=long_rope_after,
        )
        scheduler.transfers.progress_tokens = 8
        launcher = self.runner
        if drafts:
            launcher = Speculator(
                self.runner, FakeDrafter(random, self.runner.pool), PausingSizer(random, drafts.slots)
            )
        self.engine = Engine(scheduler, launcher, self.copier, self.storage, clock=self.busy_seconds)
        self.directory = PinDirectory()
        self.steps = 0
        self.read_aheads = []
        self.calls = {}
        self.replies = []
        self._unpins = {}
        self._held_at_preemptions = None
        self._ids = count()

    @property
    def stats(self):
        return self.engine.stats()

    def busy_seconds(self):
        """The engine's clock: a step takes a second, and `row_seconds` for each row."""
        return len(self.runner.steps) + self.row_seconds * self.runner.tokens_run

    def read_ahead(self, call, prompt, **options):
        """Has `prompt` read as the next turn of `call`."""
        read_ahead = ReadAheadRequest(
            array("i", prompt), call.submit.namespace, call.submit.request_id, epoch=call.epoch, **options
        )
        self.read_aheads.append(read_ahead)
        self.engine.handle(read_ahead)

    def submit(self, prompt, max_tokens=1, *, sampling=None, tenant="", salt="", late=False, **options):
        """A `late` request was stamped before its tenant's last flush, as when that was relayed."""
        sampling = sampling or Sampling(max_tokens, temperature=0)
        namespace = Namespace(tenant, salt)
        submit = Submit(next(self._ids), array("i", prompt), sampling, namespace=namespace, **options)
        call = self.calls[submit.request_id] = Call(submit, [[] for _ in range(submit.choices)])
        call.epoch = self.cache.epochs[tenant] - late
        call.flushed = late
        self.engine.handle(replace(submit, epoch=call.epoch))
        return call

    def ask(self, prompt, max_tokens=1, **options):
        call = self.submit(prompt, max_tokens, **options)
        self.run_until_idle()
        return call

    def hang_up(self, call, choice=None):
        self.engine.handle(Abort(call.submit.request_id, choice))
        call.finished |= set(range(call.submit.choices)) if choice is None else {choice}

    def flush(self, tenant=""):
        self.engine.handle(Flush(next(self._ids), tenant))
        for call in self.calls.values():
            call.flushed |= call.submit.namespace.tenant == tenant

    def unpin(self, name, tenant=""):
        command = self._unpins[request_id] = Unpin(request_id := next(self._ids), tenant, name)
        self.engine.handle(command)

    def pins(self, tenant=""):
        """As the front end knows them."""
        return {pin.name: list(pin.tokens) for pin in self.directory.of(tenant)}

    def stored_pins(self, tenant=""):
        return {pin.name: list(pin.tokens) for pin in self.storage.pins if pin.namespace.tenant == tenant}

    def step(self, times=1):
        for _ in range(times):
            self.runner.masker.work()
            self.engine.step()
            self.steps += 1
            self._check_reading_is_in_nobodys_way()
            audit(self.cache)
            report = self.engine.report()
            self.directory.update(report.pins)
            listed = {key_of_pin(pin): pin for tenant in ("", "a", "b") for pin in self.directory.of(tenant)}
            assert listed == dict(self.engine.named_pins.all()), "the front end has missed a change"
            for event in report.events:
                self._receive(event)

    def run_until_idle(self, limit=20_000):
        for _ in range(limit):
            self.step()
            if not self.engine.busy:
                assert all(call.done for call in self.calls.values())
                assert (self.stats.locked_tokens, len(self.cache.paths)) == (0, 0), "nothing stays held"
                assert not self.runner.masker.open_requests
                return
        raise AssertionError("the engine never became idle")

    def _check_reading_is_in_nobodys_way(self):
        """No request is refused or preempted while a reading holds anything."""
        scheduler = self.engine.scheduler
        if scheduler.read_ahead._current is None:
            self._held_at_preemptions = None
            return
        admission = scheduler.admission
        assert admission._refused is None or admission._refused[0] not in admission.queued
        if self._held_at_preemptions and self._held_at_preemptions[0] is scheduler.read_ahead._current:
            assert self._long_rope_after or self._held_at_preemptions[1] == scheduler.admission.preemptions
        self._held_at_preemptions = scheduler.read_ahead._current, scheduler.admission.preemptions

    def _receive(self, event):
        if event.request_id < 0:  # the engine's own
            return
        call = self.calls.get(event.request_id)
        match event:
            case Progress():
                assert event.cached <= event.processed <= event.total
                call.progress.append(event)
            case Prefilled():
                self._check_prefill(call, event)
            case Generated():
                assert call.cache is not None
                call.outputs[event.choice] += event.tokens
                if event.finish_reason:
                    assert call.outputs[event.choice] == answer_without_cache(call.submit, event.choice)
                    call.finished.add(event.choice)
                    self._check_pin_is_stored(in_its_namespace(call.submit, self._long_rope_after))
            case Failed(cause="grammar"):
                assert max(map(len, call.outputs)) == int(call.submit.sampling.grammar)
                call.failure = event.cause
            case Failed(cause="internal"):
                assert InjectedError.__name__ in event.message, "a step raised something of its own"
                call.failure = event.cause
            case Failed() if call:
                assert event.cause in ("pin_budget", "not_stored") or POISON in call.submit.prompt
                call.failure = event.cause
            case Pins() if self.storage and (unpin := self._unpins.get(event.request_id)):
                assert not [name for name in self.stored_pins(unpin.tenant) if unpin.name in (None, name)]
                self.replies.append(event)
            case _:
                self.replies.append(event)

    def _check_pin_is_stored(self, submit):
        for pin in submit.pins if self.storage and submit.use_cache else ():
            if pin.name is not None and pin.stored and pin.length:
                wanted = pin.named_pin(submit.namespace, submit.prompt)
                assert wanted in self.storage.pins_ever_stored, (
                    "success was answered for a pin that is not stored"
                )

    def _check_prefill(self, call, event):
        prompt = call.submit.prompt
        assert call.cache is None
        assert call.progress
        assert 0 <= event.cache.in_flight <= event.cache.cached_tokens < len(prompt)
        assert call.submit.use_cache or not event.cache.cached_tokens
        if call.submit.sampling.prompt_logprobs is not None:
            rows = rows_of(prompt)
            assert event.prompt_scores == [fake_score(rows[:at], prompt[at]) for at in range(1, len(prompt))]
        call.miss = event.miss
        call.cache, call.first_token_step = event.cache, len(self.runner.steps)
