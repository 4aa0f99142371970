"""Carries out what other replicas have done, and tells a router when that has caught up."""

import time
from collections.abc import Callable

from trunkline.engine.named_pins import NamedPins
from trunkline.messages import CatchUp, CaughtUp
from trunkline.tier_jobs import FlushNotice
from trunkline.tiers.interface import Peers


class Relay:
    def __init__(self, peers: Peers, named_pins: NamedPins) -> None:
        self._peers = peers
        self._named_pins = named_pins
        self.catching_up: dict[CatchUp, float] = {}  # with when each was asked

    def catch_up(self, command: CatchUp) -> None:
        self.catching_up[command] = time.monotonic()
        self._peers.hurry()

    def hear(self, flush: Callable[[str], None]) -> list[CaughtUp]:
        """`flush` erases a tenant's state here. A peer's pin counts once its state has been brought."""
        # Asked first, so that the news has all that those exchanges brought.
        outcomes = {ask: self._peers.has_exchanged(ask.tenant, at) for ask, at in self.catching_up.items()}
        for notice in self._peers.news():
            if isinstance(notice, FlushNotice):
                flush(notice.tenant)
            else:
                self._named_pins.hear(notice)
        answers = []
        for command, exchanged in outcomes.items():
            if exchanged is not None and not self._named_pins.is_restoring(command.tenant):
                del self.catching_up[command]
                answers.append(CaughtUp(command.request_id, exchanged))
        return answers
