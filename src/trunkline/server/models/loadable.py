"""What the pool needs of a model, whatever its kind."""

from typing import Protocol

from trunkline.records import MemoryShare
from trunkline.settings import Settings

PROCESS_BYTES = 512 * 2**20  # about what Python, torch and a step's activations take


class Loadable(Protocol):
    """Its calls come on the event loop, and only one model starts or stops at a time."""

    settings: Settings

    @property
    def is_running(self) -> bool:
        """From the end of `start` until `stop` begins, or its process dies."""

    async def fetch(self) -> int:
        """Downloads what is missing. Returns about how many bytes of RAM `start` needs."""

    async def start(self, share: MemoryShare) -> None:
        """Raises `NoRoomError` if it might fit without another model, or else `StartupError`."""

    async def stop(self) -> None:
        """Returns once its process has gone, and its memory is free."""

    def promised_bytes(self) -> int:
        """The RAM that it will come to use, and has not touched yet."""
