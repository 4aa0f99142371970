"""Applies other replicas' flushes and pins, and tells a router when this replica has caught up."""

import time
from collections.abc import Callable

from trunkline.engine.named_pins import NamedPins
from trunkline.messages import CatchUp, CaughtUp
from trunkline.tier_jobs import FlushNotice
from trunkline.tiers.shared.sync import ReplicaSync


class Relay:
    def __init__(self, peers: ReplicaSync, named_pins: NamedPins) -> None:
        self._peers = peers
        self._named_pins = named_pins
        self.catching_up: dict[CatchUp, float] = {}  # with when each was asked

    def catch_up(self, command: CatchUp) -> None:
        self.catching_up[command] = time.monotonic()
        self._peers.changed.set()  # starts the next exchange at once

    def apply_notices(self, flush: Callable[[str], None]) -> list[CaughtUp]:
        """`flush` erases a tenant's state here. A peer's pin is caught up with once its KV is loaded."""
        # Asked before taking the notices, so that those include all that these exchanges brought.
        outcomes = {ask: self._peers.has_exchanged(ask.tenant, at) for ask, at in self.catching_up.items()}
        for notice in self._peers.take_notices():
            if isinstance(notice, FlushNotice):
                flush(notice.tenant)
            else:
                self._named_pins.apply_notice(notice)
        answers = []
        for command, exchanged in outcomes.items():
            if exchanged is not None and not self._named_pins.is_restoring(command.tenant):
                del self.catching_up[command]
                answers.append(CaughtUp(command.request_id, exchanged))
        return answers
