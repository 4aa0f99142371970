"""The connection to Valkey or Redis, and the names of our keys in it."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from trunkline.errors import StartupError
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.segments import owner_of

Command: TypeAlias = tuple[str | bytes | int, ...]

_LAYOUT_VERSION = 1  # of the keys, and of every value but a payload, which has its own
_SOCKET_SECONDS = 2.0  # only background threads wait this long


def key_of(kind: str, tenant: str, name: str = "") -> str:
    return f"trunkline:{_LAYOUT_VERSION}:{kind}:{owner_of(tenant).hex()[:32]}:{name}"


def set_bits(bitmap: bytes) -> list[int]:
    """The offsets that SETBIT has set, in order."""
    return [offset for offset in range(8 * len(bitmap)) if bitmap[offset // 8] & (0x80 >> offset % 8)]


class StoreConnection:
    """For any thread."""

    def __init__(self, url: str) -> None:
        self.up = False  # while False, no job touches the network; the next exchange of notices resets it
        self.answered_at: dict[int, float] = {}  # by thread: when the store last answered it
        self.log = FaultLog("shared cache")
        try:
            self._client = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=_SOCKET_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            self._client.connection_pool.make_connection()  # checks the options, and connects to nothing
        except (TypeError, ValueError, redis.RedisError):  # the message may quote part of a password
            raise StartupError("--shared-cache has an unknown option, or a bad value, after its ?") from None

    def call(self, *command: str | bytes | int) -> Any:
        return self.run([command])[0]

    def run(self, commands: Iterable[Command]) -> list[Any]:
        """In one round trip. A key of the wrong type is damage: it is removed, and its command run again."""
        commands = list(commands)
        answers = self._pipeline(commands)
        for index, command in enumerate(commands):
            if isinstance(answers[index], Exception) and "WRONGTYPE" in str(answers[index]):
                key = command[3 if command[0] == "EVAL" else 1]
                answers[index] = self._pipeline([("UNLINK", key), command])[1]
            if isinstance(answers[index], Exception):
                raise answers[index]
        return answers

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """As `FaultLog.surviving`, but it notes a lost connection and logs only the error's type."""
        try:
            yield
        except Exception as error:
            if isinstance(error, redis.ConnectionError | redis.TimeoutError):
                self.up = False
            self.log.report(what, type(error).__name__)  # a message may quote a command, even AUTH

    def _pipeline(self, commands: list[Command]) -> list[Any]:
        pipeline: Any = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        answers = list(pipeline.execute(raise_on_error=False))
        self.answered_at[threading.get_ident()] = time.monotonic()
        return answers
