"""Sends pins, unpins and flushes to every replica before the client gets its reply."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import urlencode

from trunkline.errors import EngineError
from trunkline.fleet.replica import NO_REPLICA, Replica, ReplicaReply, ReplicaRequest, ask_each

_log = logging.getLogger(__name__)


class Broadcaster:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # same order on all replicas

    async def pin(self, message: ReplicaRequest, made: ReplicaReply) -> list[ReplicaReply]:
        """Repeats a pin that one replica has made. The others load its state, if there is a shared store."""
        async with self._locks[message.tenant]:
            answers, has_store = await self._send_to_all(message)
            if not has_store:  # unnamed pins may have taken up a replica's budget
                await _unpin_older([each.replica for each in answers if each.status == 409], message, made)
        return [answer for answer in answers if answer.status != 409] or answers

    async def pass_on_pin(self, message: ReplicaRequest, made: ReplicaReply) -> None:
        """Spreads a pin whose tokens only its maker knows. Without a shared store, it stays there."""
        async with self._locks[message.tenant]:
            others = [replica for replica in self._replicas if replica is not made.replica]
            if not await made.replica.catch_up(message):
                return await _unpin_older(others, message, made)
            for replica in others:
                replica.missed_changes[message.tenant] += 1
            await asyncio.gather(*(replica.catch_up(message) for replica in others))

    async def unpin(self, message: ReplicaRequest) -> list[ReplicaReply]:
        async with self._locks[message.tenant]:
            answers, _ = await self._send_to_all(message)
        # A replica answers 404 if the store told it of the deletion before we did.
        return [answer for answer in answers if answer.status != 404] or answers

    async def flush(self, message: ReplicaRequest) -> list[ReplicaReply]:
        answers, _ = await self._send_to_all(message)
        return answers

    async def _send_to_all(self, message: ReplicaRequest) -> tuple[list[ReplicaReply], bool]:
        """Also returns whether the store has the change. Raises if a replica missed it and there is no store.

        Each replica also tells the others through the store. If that notice arrived late, it would undo what
        the client does next. So all replicas write their notices now, and then all read the others'.
        """
        answers = await ask_each(self._replicas, message)
        reached = [answer.replica for answer in answers]
        has_store = False
        for _ in ("write", "read"):
            exchanged = await asyncio.gather(*(replica.catch_up(message) for replica in reached))
            has_store = has_store or any(exchanged)
            if not has_store:
                break
        absent = [each for each in self._replicas if each not in reached and not each.is_misconfigured]
        if has_store:
            for replica in absent:
                replica.missed_changes[message.tenant] += 1
        if not reached:
            raise EngineError(NO_REPLICA)
        if absent and not has_store:
            urls, count = " ".join(replica.url for replica in absent), len(reached) + len(absent)
            _log.warning("a pin or a flush has not reached %s", urls)
            problem = f"this has reached only {len(reached)} of {count} replicas"
            raise EngineError(f"{problem}: send it again later")
        return answers, has_store


async def _unpin_older(replicas: Sequence[Replica], caller: ReplicaRequest, made: ReplicaReply) -> None:
    """Removes the name's old pin from replicas that did not get its new one."""
    which = {key: value for key, value in made.json().items() if key in ("name", "model")}
    await ask_each(replicas, caller.with_route("DELETE", "/v1/prefixes", urlencode(which)))
