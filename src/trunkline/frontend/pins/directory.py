"""The front end's copy of the engine's named pins, so that naming or listing them waits for no step."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Lock

from trunkline.errors import UnknownPinError
from trunkline.frontend.pins.abridging import PinnedChat
from trunkline.records import NamedPin, PinKey


@dataclass(eq=False)
class ListedPin:
    pin: NamedPin
    chat: PinnedChat | None = None
    is_read: bool = False  # whether `chat` has been worked out. That is done once, at the first use.
    reading: Lock = field(default_factory=Lock)


class PinDirectory:
    """One thread calls `update`, and any may call the rest."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, dict[str, ListedPin]] = defaultdict(dict)

    def update(self, changes: Iterable[tuple[PinKey, NamedPin | None]]) -> None:
        for (tenant, name), pin in changes:
            listed = self._by_tenant[tenant]
            if pin is None:
                listed.pop(name, None)
            elif name not in listed or listed[name].pin != pin:
                listed[name] = ListedPin(pin)

    def of(self, tenant: str) -> list[NamedPin]:
        """In the order of their names."""
        return [listed.pin for _, listed in sorted(self._by_tenant[tenant].copy().items())]

    def get(self, tenant: str, name: str) -> ListedPin | None:
        return self._by_tenant[tenant].get(name)

    def find(self, tenant: str, name: str) -> ListedPin:
        if listed := self.get(tenant, name):
            return listed
        raise UnknownPinError(f"there is no pin named {name!r}: GET /v1/prefixes lists them", "prefix")
