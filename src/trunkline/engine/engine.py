"""The step loop: plan, launch, commit. It never waits for the device or for a tier."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from trunkline.engine.forecast import forecast
from trunkline.engine.named_pins import NamedPins
from trunkline.engine.relay import Relay
from trunkline.engine.surveyor import Surveyor
from trunkline.messages import (
    Abort,
    Command,
    Done,
    Explain,
    Flush,
    Flushed,
    Generated,
    ListPins,
    Peek,
    Pins,
    Report,
    Stats,
    Submit,
    Survey,
    Unpin,
)
from trunkline.records import Speculation
from trunkline.runner.interface import Launcher, Pending
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import Locate, StorageJob
from trunkline.tiers.interface import HostCopier, Peers, Storage

POLL_SECONDS = 0.0002
# Smaller steps are bound by reading the weights, and say little about the rate of a prefill.
_RATE_SAMPLE_TOKENS = 64


class _Launched(NamedTuple):
    outputs: Pending
    prompt_tokens: int
    at: float


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Launcher,
        copier: HostCopier,
        storage: Storage | None,
        peers: Peers | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.named_pins = NamedPins(scheduler.cache.pins, storage, peers)
        self.relay: Relay | None = None  # set once the stored pins are back, so that a flush spares them
        self.surveyor = Surveyor(scheduler)
        self._runner = runner
        self._copier = copier
        self._storage = storage
        self._launched: deque[_Launched] = deque()
        self._explaining: dict[StorageJob, Submit] = {}  # by the look-up that each waits for
        self._copies_submitted = 0
        self._last_commit = 0.0
        self._speculation = Speculation()

    @property
    def serving(self) -> bool:
        return bool(self.scheduler.requests or self._launched)

    @property
    def busy(self) -> bool:
        unfinished = self._explaining or self.scheduler.cache.placement.erased
        return self.serving or self.scheduler.transfers.busy or bool(unfinished)

    @property
    def between_steps(self) -> bool:
        """Whether no step is running, or only the one that a runner that looks ahead always has."""
        return len(self._launched) <= self._runner.lookahead

    def handle(self, command: Command) -> None:
        self._hear_peers()
        for abort in self.relay.overruled_by(command) if self.relay else ():
            self._obey(abort)
        self._obey(command)

    def _hear_peers(self) -> None:
        for command in self.relay.commands() if self.relay else ():
            self._obey(command)

    def _obey(self, command: Command) -> None:
        scheduler = self.scheduler
        scheduler.cache.pins.expire()
        match command:
            case Submit():
                scheduler.submit(command)
            case Abort():
                scheduler.abort(command)
            case Flush():
                self._drain()  # so that requests that have ended hold nothing
                self.surveyor.flush(command.tenant)
                scheduler.flush(command)
                if command.relayed:
                    scheduler.events.append(Flushed(command.request_id, command.tenant))
            case Unpin(request_id, tenant, name):
                scheduler.events.append(Pins(request_id, self.named_pins.remove(tenant, name)))
            case ListPins(request_id, tenant):
                scheduler.events.append(Pins(request_id, self.named_pins.of(tenant)))
            case Explain(submit) if self.relay and self._storage and submit.use_cache:
                look_up = Locate(submit.namespace, submit.prompt[:-1])
                self._explaining[look_up] = submit
                self._storage.submit(look_up)
            case Explain(submit):
                scheduler.events.append(forecast(scheduler, self._storage, submit))
            case Survey():
                self.surveyor.ask(command)
            case Peek():
                scheduler.events.append(self.surveyor.peek(command))

    def step(self) -> bool:
        """Does whatever can be done now, and says whether there was anything."""
        self._hear_peers()
        advanced = self._collect_transfers() | self.scheduler.cache.placement.sweep()
        if self.between_steps and (step := self.scheduler.plan()):
            self._start_transfers()
            started = time.perf_counter()
            self._launched.append(_Launched(self._runner.launch(step.spans), step.prompt_tokens, started))
            advanced = True
        if self._launched and self._launched[0].outputs.ready():
            self._commit()
            advanced = True
        self._start_transfers()
        self.named_pins.store_if_changed()
        return advanced

    def report(self) -> Report:
        events, self.scheduler.events = self.scheduler.events, []
        if self.scheduler.cache.placement.erased:  # a flush is done only once the counts show it
            self.scheduler.events += [event for event in events if isinstance(event, Done)]
            events = [event for event in events if not isinstance(event, Done)]
        return Report(events, self.stats())

    def stats(self) -> Stats:
        scheduler, cache, running = self.scheduler, self.scheduler.cache, self.scheduler.count_running()
        return Stats(
            prefill_tokens=scheduler.prefill_tokens,
            preemptions=scheduler.preemptions,
            speculation=self._speculation,
            running=running,
            waiting=len(scheduler.requests) - running,
            locked_tokens=cache.placement.held_tokens,
            device_tokens=cache.placement.device_tokens,
            host_tokens=cache.placement.host_tokens,
            pinned_tokens=cache.pins.charged.total(),
        )

    def run_until_idle(self) -> Report:
        self._step_while(lambda: self.busy)
        return self.report()

    def close(self) -> None:
        """Drops open requests and writes what storage lacks."""
        self._hear_peers()
        self.relay = None
        for request_id in list(self.scheduler.requests):
            self.scheduler.abort(Abort(request_id))
        if not self._storage:
            return
        self._storage.hurry()  # what that gives up on is saved below
        self._step_while(lambda: self.busy or self._copier.finished() < self._copies_submitted)
        self.named_pins.store_if_changed()
        self._runner.settle()
        self._storage.close(self.scheduler.cache.stored())

    def _commit(self) -> None:
        pending, prompt_tokens, started = self._launched.popleft()
        result, earlier = pending.result(), len(self.scheduler.events)
        self.scheduler.commit(result)
        if result.accepted:
            outputs = [event for event in self.scheduler.events[earlier:] if isinstance(event, Generated)]
            lengths = [len(output.tokens) for output in outputs if output.verified]
            self._speculation += Speculation(len(lengths), sum(lengths))
        now = time.perf_counter()
        if self._storage and prompt_tokens >= _RATE_SAMPLE_TOKENS:
            rate = prompt_tokens / (now - max(started, self._last_commit))
            self._storage.compute_rate = 0.75 * (self._storage.compute_rate or rate) + 0.25 * rate
        self._last_commit = now

    def _drain(self) -> None:
        while self._launched:
            while not self._launched[0].outputs.ready():
                time.sleep(POLL_SECONDS)
            self._commit()

    def _step_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            if not self.step():
                time.sleep(POLL_SECONDS)

    def _collect_transfers(self) -> bool:
        transfers = self.scheduler.transfers
        jobs = self._storage.collect() if self._storage else []
        theirs = [(job, outcome) for job, outcome in jobs if job not in self._explaining]
        self.scheduler.events += transfers.settle(self._copier.finished(), theirs)
        for job, _ in jobs:
            if isinstance(job, Locate) and (submit := self._explaining.pop(job, None)):
                self.scheduler.events.append(forecast(self.scheduler, self._storage, submit, job.checkpoint))
        return bool(jobs)

    def _start_transfers(self) -> None:
        transfers = self.scheduler.transfers
        copies, jobs = transfers.take()
        if copies or jobs:
            self._runner.settle()
        for copy in copies:
            self._copier.submit(copy)
        self._copies_submitted += len(copies)
        if self._storage:
            self._storage.paced = self.serving and self._runner.on_host
            for job in jobs:
                self._storage.submit(job)
            if transfers.short_of_slots and transfers.saving:
                self._storage.hurry()
