"""The step loop: plan, launch, commit. It never waits for the device or for a tier."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from trunkline import messages
from trunkline.engine.flushes import Flushes
from trunkline.engine.forecast import forecast
from trunkline.engine.named_pins import NamedPins
from trunkline.engine.relay import Relay
from trunkline.engine.snapshots import TreeSnapshots
from trunkline.messages import Abort, Command, Failed, Generated, Report, Stats, Submit
from trunkline.records import NamedPin
from trunkline.runner.interface import Launcher, Pending
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import in_its_namespace
from trunkline.tier_jobs import CheckpointsWanted, Erase, Locate, ReadResult, Save, StorageJob, WriteResult
from trunkline.tiers.interface import HostCopier, Storage
from trunkline.tiers.shared.sync import ReplicaSync

logger = logging.getLogger(__name__)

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
        peers: ReplicaSync | None = None,
        can_restore: Callable[[NamedPin], bool] = lambda pin: True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`can_restore` says whether a stored pin is one that this engine could be asked for."""
        self.scheduler = scheduler
        self.named_pins = NamedPins(scheduler, storage, peers, can_restore, runner.finish_deferred_writes)
        self.snapshots = TreeSnapshots(scheduler)
        self._flushes = Flushes(scheduler, self.named_pins, self.snapshots)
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
        self._verified_steps = self._verified_tokens = 0

    @property
    def serving(self) -> bool:
        return bool(self.scheduler.requests or self._launched)

    @property
    def busy(self) -> bool:
        if self.serving or self.scheduler.read_ahead or self.scheduler.transfers.busy or self._explaining:
            return True
        return self.named_pins.busy or self._flushes.busy or bool(self._relay and self._relay.catching_up)

    @property
    def between_steps(self) -> bool:
        """Whether another step may be launched: none is running, or just one on a runner that plans ahead."""
        return len(self._launched) <= self._runner.lookahead

    def handle(self, command: Command) -> None:
        self.scheduler.cache.pins.expire()
        self._apply_peers_changes()
        try:
            self._handle(command)
        except Exception as error:
            logger.exception("the engine could not handle a %s", type(command).__name__)
            if not isinstance(command, messages.ReadAheadRequest | Abort | messages.Stop):
                self.scheduler.abort(Abort(command.request_id))
                self.scheduler.events.append(Failed.internal(command.request_id, error))

    def _handle(self, command: Command) -> None:
        scheduler = self.scheduler
        match command:
            case messages.Submit() if named := [pin for pin in command.pins if pin.name is not None]:
                self.named_pins.submit(self._with_epoch(command), *named)
            case messages.Submit():
                if command.prefix is not None:
                    self.named_pins.renew((command.namespace.tenant, command.prefix))
                scheduler.submit(self._with_epoch(command))
            case messages.ReadAheadRequest():
                scheduler.read_ahead.add(in_its_namespace(command, scheduler.long_rope_after))
            case messages.Abort():
                self.named_pins.abort(command)
                scheduler.abort(command)
            case messages.Flush(request_id, tenant):
                self._flush(tenant, request_id)
            case messages.Unpin():
                self.named_pins.unpin(command)
            case messages.Explain(submit):
                self._explain(in_its_namespace(self._with_epoch(submit), scheduler.long_rope_after))
            case messages.CatchUp() if self._relay:
                self._relay.catch_up(command)
            case messages.CatchUp():
                scheduler.events.append(messages.CaughtUp(command.request_id, exchanged=False))
            case messages.TakeSnapshot():
                self.snapshots.ask(command)
            case messages.LookUpPrefix():
                scheduler.events.append(self.snapshots.look_up(command))

    def step(self) -> bool:
        """Does whatever can be done now, and says whether there was anything."""
        advanced = self._collect_transfers()
        self._apply_peers_changes()
        if self.between_steps and (step := self.scheduler.plan()):
            self._start_transfers()
            started, advanced = self._clock(), True
            try:
                self._launched.append(_Launched(self._runner.launch(step.spans), step.prompt_tokens, started))
            except Exception as error:
                self._fail_step(error)
        if self._launched and self._launched[0].outputs.ready():
            self._commit()
            advanced = True
        advanced |= self.named_pins.advance()
        advanced |= self._flushes.advance(self._committed_steps)
        self._start_transfers()
        return advanced

    def report(self) -> Report:
        events, self.scheduler.events = self.scheduler.events, []
        return Report(events, self.stats(), self.named_pins.take_changes())

    def stats(self) -> Stats:
        scheduler, cache, running = self.scheduler, self.scheduler.cache, self.scheduler.count_running()
        return Stats(
            prefill_tokens=scheduler.prefill_tokens,
            preemptions=scheduler.admission.preemptions,
            verified_steps=self._verified_steps,
            verified_tokens=self._verified_tokens,
            running=running,
            waiting=len(scheduler.requests) - running,
            read_aheads=len(scheduler.read_ahead),
            locked_tokens=cache.placement.held_tokens - scheduler.read_ahead.held_tokens,
            device_tokens=cache.placement.device_tokens,
            host_tokens=cache.placement.host_tokens,
            pinned_tokens=cache.pins.charged.total(),
        )

    def run_until_idle(self) -> Report:
        self._step_while(lambda: self.busy)
        return self.report()

    def close(self) -> None:
        """Drops open requests and writes what storage lacks."""
        self._apply_peers_changes()
        self._relay = None
        self.named_pins.close()
        self.scheduler.read_ahead.clear()
        for request_id in list(self.scheduler.requests):
            self.scheduler.abort(Abort(request_id))
        if not self._storage:
            return
        self._storage.expedite_saves()  # whatever it gives up on is saved below
        self._step_while(lambda: self.busy or self._copier.finished() < self._copies_submitted)
        self._runner.finish_deferred_writes()
        self._storage.close(self.scheduler.cache.stored())

    def _with_epoch(self, submit: Submit) -> Submit:
        if submit.epoch is not None:
            return submit
        return replace(submit, epoch=self.scheduler.cache.epochs[submit.namespace.tenant])

    def _explain(self, submit: Submit) -> None:
        if self._storage and submit.use_cache:
            # The last token always runs, so a checkpoint after it is of no use.
            tokens = submit.prompt[:-1] if self.scheduler.cache.checkpoint_tokens else submit.prompt
            self._explaining[job := Locate(submit.namespace, tokens)] = submit
            self._storage.submit(job)
        else:
            self.scheduler.events.append(forecast(self.scheduler, submit, None))

    def _apply_peers_changes(self) -> None:
        if self._relay:
            caught_up = self._relay.apply_notices(self._flush)
            self.scheduler.events += caught_up

    def _flush(self, tenant: str, request_id: int | None = None) -> None:
        self._flushes.start(tenant, request_id, self._committed_steps + len(self._launched))
        self._start_transfers()  # now, so that no peer's notice can outdate the erase's list of pins

    def _fail_step(self, error: Exception) -> None:
        if not self._runner.on_cpu:  # after an error on a GPU, no later kernel can be trusted
            raise error
        logger.error("a step failed, and so do its requests", exc_info=error)
        self.scheduler.fail_step(error)

    def _commit(self) -> None:
        pending, prompt_tokens, started = self._launched.popleft()
        self._committed_steps += 1
        try:
            result, earlier = pending.result(), len(self.scheduler.events)
        except Exception as error:
            return self._fail_step(error)
        now = self._clock()
        seconds, self._last_commit = now - max(started, self._last_commit), now
        self.scheduler.commit(result, seconds)
        if result.accepted:
            outputs = [event for event in self.scheduler.events[earlier:] if isinstance(event, Generated)]
            lengths = [len(output.tokens) for output in outputs if output.verified]
            self._verified_steps += len(lengths)
            self._verified_tokens += sum(lengths)
        if self._storage and prompt_tokens >= _RATE_SAMPLE_TOKENS and seconds:
            rate = prompt_tokens / seconds
            self._storage.compute_rate = 0.75 * (self._storage.compute_rate or rate) + 0.25 * rate

    def _step_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            if not self.step():
                time.sleep(POLL_SECONDS)

    def _collect_transfers(self) -> bool:
        transfers = self.scheduler.transfers
        transfers.copies_finished = self._copier.finished()
        if not self._storage:
            return False
        results = self._storage.collect()
        for result in results:
            match result:
                case ReadResult() if submit := self._explaining.pop(result.job, None):
                    self.scheduler.events.append(forecast(self.scheduler, submit, result))
                case ReadResult():
                    transfers.read_ended(result)
                case CheckpointsWanted():
                    transfers.claims.mark_checkpoints(result)
                case WriteResult(Save() as job):
                    transfers.save_ended(job)
                case WriteResult(Erase()):
                    self._flushes.erase_ended(result)
                case WriteResult():
                    self.named_pins.job_ended(result)
        for claim in transfers.claims.take_finished():
            self._storage.release(claim)
        return bool(results)

    def _start_transfers(self) -> None:
        transfers, copies = self.scheduler.transfers, self.scheduler.cache.placement.copies
        if copies or transfers.new_jobs:
            self._runner.finish_deferred_writes()
            for copy in copies:
                self._copier.submit(copy)
            self._copies_submitted += len(copies)
            copies.clear()
        if self._storage:
            self._storage.paced = self.serving and self._runner.on_cpu
            for job in transfers.new_jobs:
                self._storage.submit(job)
            transfers.new_jobs.clear()
            if transfers.short_of_slots and transfers.saving:
                self._storage.expedite_saves()
