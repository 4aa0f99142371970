"""Turns what other replicas have done into commands for this engine."""

from collections.abc import Iterator
from itertools import count

from trunkline.engine.named_pins import NamedPins
from trunkline.messages import Abort, Command, EngineInfo, Flush, Submit
from trunkline.records import NamedPin, PinRequest, Sampling
from trunkline.tier_jobs import FlushNotice
from trunkline.tiers.interface import Peers


def pin_request(request_id: int, pin: NamedPin, info: EngineInfo) -> Submit | None:
    """A stored pin is an ordinary request: its rows are loaded, or computed if they are gone."""
    if len(pin.tokens) > info.max_model_len or max(pin.tokens) >= info.vocab_size:
        return None
    request = PinRequest(len(pin.tokens), pin.ttl, pin.name)
    return Submit(request_id, pin.tokens, Sampling(0), 1, pin.namespace, pins=(request,))


class Relay:
    def __init__(self, peers: Peers, named_pins: NamedPins, info: EngineInfo) -> None:
        self._peers = peers
        self._named_pins = named_pins
        self._info = info
        self._ids = count(-1, -1)  # the front end's are not negative, so it passes over the answers
        self._requests: dict[tuple[str, str], int] = {}  # those that were to bring the dormant pins

    def commands(self) -> Iterator[Command]:
        # A pin that is still on its way must not undo a later change made here.
        for key in [key for key in self._requests if key not in self._named_pins.dormant]:
            yield from self._abort(key)
        for notice in self._peers.news():
            if isinstance(notice, FlushNotice):
                yield Flush(next(self._ids), notice.tenant, relayed=True)
                continue
            yield from self._abort(key := (notice.tenant, notice.name))
            self._named_pins.hear(notice)
            if notice.pin and (submit := pin_request(next(self._ids), notice.pin, self._info)):
                self._requests[key] = submit.request_id
                yield submit

    def overruled_by(self, command: Command) -> Iterator[Abort]:
        """A pin asked for here is the latest word on its name, even if it changes nothing."""
        if not isinstance(command, Submit):
            return
        for pin in command.pins:
            if pin.name is not None:
                tokens = command.prompt[: pin.length]
                self._named_pins.renew(NamedPin(command.namespace, pin.name, tokens, pin.ttl))
                yield from self._abort((command.namespace.tenant, pin.name))

    def _abort(self, key: tuple[str, str]) -> Iterator[Abort]:
        if key in self._requests:
            yield Abort(self._requests.pop(key))
