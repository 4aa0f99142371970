"""The step loop: plan, launch, commit. It never waits for the device or for a tier."""

import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from trunkline.engine.flushes import Flushes
from trunkline.engine.forecast import forecast
from trunkline.engine.named_pins import NamedPins
from trunkline.engine.relay import Relay
from trunkline.engine.snapshots import TreeSnapshots
from trunkline.messages import (
    Abort,
    CatchUp,
    CaughtUp,
    Command,
    Explain,
    Flush,
    Generated,
    ListPins,
    LookUpPrefix,
    Pins,
    ReadAheadRequest,
    Report,
    Stats,
    Submit,
    TakeSnapshot,
    Unpin,
)
from trunkline.records import NamedPin, SpeculationCounts
from trunkline.runner.interface import Launcher, Pending
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import in_its_namespace
from trunkline.tier_jobs import ChangePin, Locate, RecordPins, StorageJob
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
        can_restore: Callable[[NamedPin], bool] = lambda pin: True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`can_restore` says whether a stored pin is one that this engine could be asked for."""
        self.scheduler = scheduler
        self._own_ids = count(-1, -1)  # the front end's are not negative, so it passes over the answers
        self.named_pins = NamedPins(scheduler, storage, peers, can_restore, self._own_ids)
        self.snapshots = TreeSnapshots(scheduler)
        self._flushes = Flushes(scheduler, self.named_pins, self.snapshots, self._own_ids)
        self._relay = Relay(peers, self.named_pins) if peers else None
        self._runner = runner
        self._clock = clock
        self._copier = copier
        self._storage = storage
        self._launched: deque[_Launched] = deque()
        self._explaining: dict[StorageJob, Submit] = {}  # by the look-up that each waits for
        self._committed_steps = 0
        self._copies_submitted = 0
        self._last_commit = 0.0
        self._speculation = SpeculationCounts()

    @property
    def serving(self) -> bool:
        return bool(self.scheduler.requests or self._launched)

    @property
    def busy(self) -> bool:
        if self.serving or self.scheduler.transfers.busy or self.named_pins.busy or self._flushes.busy:
            return True
        return bool(self.scheduler.reader or self._explaining or (self._relay and self._relay.catching_up))

    @property
    def between_steps(self) -> bool:
        """Whether no step is running, or only the one that a runner that looks ahead always has."""
        return len(self._launched) <= self._runner.lookahead

    @property
    def _launched_steps(self) -> int:
        return self._committed_steps + len(self._launched)

    def handle(self, command: Command) -> None:
        scheduler = self.scheduler
        scheduler.cache.pins.expire()
        self._hear_peers()
        match command:
            case Submit() if named := [pin for pin in command.pins if pin.name is not None]:
                self.named_pins.submit(command, *named)
            case Submit():
                scheduler.submit(command)
            case ReadAheadRequest():
                scheduler.read_ahead(command)
            case Abort():
                self.named_pins.abort(command)
                scheduler.abort(command)
            case Flush():
                self._flush(command)
            case Unpin():
                self.named_pins.unpin(command)
            case ListPins(request_id, tenant):
                scheduler.events.append(Pins(request_id, self.named_pins.of(tenant)))
            case Explain(submit):
                self._explain(in_its_namespace(submit, scheduler.long_rope_after))
            case CatchUp() if self._relay:
                self._relay.catch_up(command)
            case CatchUp():
                scheduler.events.append(CaughtUp(command.request_id, exchanged=False))
            case TakeSnapshot():
                self.snapshots.ask(command)
            case LookUpPrefix():
                scheduler.events.append(self.snapshots.peek(command))

    def step(self) -> bool:
        """Does whatever can be done now, and says whether there was anything."""
        advanced = self._collect_transfers()
        self._hear_peers()
        advanced |= self._flushes.advance(self._launched_steps)
        if self.between_steps and (step := self.scheduler.plan()):
            self._start_transfers()
            started = self._clock()
            self._launched.append(_Launched(self._runner.launch(step.spans), step.prompt_tokens, started))
            advanced = True
        if self._launched and self._launched[0].outputs.ready():
            self._commit()
            advanced = True
        self.named_pins.advance()
        self._start_transfers()
        return advanced

    def report(self) -> Report:
        return Report(self._flushes.take_events(self._committed_steps), self.stats())

    def stats(self) -> Stats:
        scheduler, cache, running = self.scheduler, self.scheduler.cache, self.scheduler.count_running()
        return Stats(
            prefill_tokens=scheduler.prefill_tokens,
            preemptions=scheduler.preemptions,
            speculation=self._speculation,
            running=running,
            waiting=len(scheduler.requests) - running,
            readings=len(scheduler.reader),
            locked_tokens=cache.placement.held_tokens - scheduler.reader.held_tokens,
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
        self._relay = None
        self.named_pins.close()
        self.scheduler.reader.clear()
        for request_id in list(self.scheduler.requests):
            self.scheduler.abort(Abort(request_id))
        if not self._storage:
            return
        self._storage.hurry()  # what that gives up on is saved below
        self._step_while(lambda: self.busy or self._copier.finished() < self._copies_submitted)
        self._runner.finish_deferred_writes()
        self._storage.close(self.scheduler.cache.stored())

    def _explain(self, submit: Submit) -> None:
        if self._relay and self._storage and submit.use_cache:
            look_up = Locate(submit.namespace, submit.prompt[:-1])
            self._explaining[look_up] = submit
            self._storage.submit(look_up)
        else:
            self.scheduler.events.append(forecast(self.scheduler, self._storage, submit))

    def _hear_peers(self) -> None:
        if self._relay:
            caught_up = self._relay.hear(self._flush_for_peer)
            self.scheduler.events += caught_up

    def _flush_for_peer(self, tenant: str) -> None:
        self._flush(Flush(next(self._own_ids), tenant, relayed=True))

    def _flush(self, flush: Flush) -> None:
        self._flushes.start(flush, self._launched_steps)
        self._start_transfers()  # now, so that no news comes between its list of pins and storage

    def _commit(self) -> None:
        pending, prompt_tokens, started = self._launched.popleft()
        self._committed_steps += 1
        result, earlier = pending.result(), len(self.scheduler.events)
        now = self._clock()
        seconds, self._last_commit = now - max(started, self._last_commit), now
        self.scheduler.commit(result, seconds)
        if result.accepted:
            outputs = [event for event in self.scheduler.events[earlier:] if isinstance(event, Generated)]
            lengths = [len(output.tokens) for output in outputs if output.verified]
            self._speculation += SpeculationCounts(len(lengths), sum(lengths))
        if self._storage and prompt_tokens >= _RATE_SAMPLE_TOKENS and seconds:
            rate = prompt_tokens / seconds
            self._storage.compute_rate = 0.75 * (self._storage.compute_rate or rate) + 0.25 * rate

    def _step_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            if not self.step():
                time.sleep(POLL_SECONDS)

    def _collect_transfers(self) -> bool:
        transfers = self.scheduler.transfers
        jobs = self._storage.collect() if self._storage else []
        theirs = [(job, outcome) for job, outcome in jobs if job not in self._explaining]
        self.scheduler.events += transfers.collect_finished(self._copier.finished(), theirs)
        for job, _ in jobs:
            if isinstance(job, ChangePin | RecordPins):
                self.named_pins.ended(job)
            elif isinstance(job, Locate) and (submit := self._explaining.pop(job, None)):
                self.scheduler.events.append(forecast(self.scheduler, self._storage, submit, job))
        return bool(jobs)

    def _start_transfers(self) -> None:
        transfers = self.scheduler.transfers
        copies, jobs = transfers.take()
        if copies or jobs:
            self._runner.finish_deferred_writes()
        for copy in copies:
            self._copier.submit(copy)
        self._copies_submitted += len(copies)
        if self._storage:
            self._storage.paced = self.serving and self._runner.on_host
            for job in jobs:
                self._storage.submit(job)
            if transfers.short_of_slots and transfers.saving:
                self._storage.hurry()
