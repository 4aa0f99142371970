"""The first message that an engine's process gets."""

from collections.abc import Sequence
from typing import NamedTuple

from trunkline.records import MemoryShare, NamedPin
from trunkline.settings import Settings
from trunkline.sources.source import ModelSource


class Launch(NamedTuple):
    settings: Settings
    model: ModelSource
    memory_share: MemoryShare
    carried_pins: Sequence[NamedPin]  # from this model's last engine, where no tier has stored them
