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

    async def pin(self, tenant: str, message: ReplicaRequest, name: str) -> list[ReplicaReply]:
        """Repeats a pin that one replica has made. The others load its state, if there is a shared store."""
        async with self._locks[tenant]:
            answers = await ask_each(self._replicas, message)
            has_store = await self._propagate(tenant, message, _replicas_of(answers))
            if not has_store:  # unnamed pins may have taken up a replica's budget
                await _unpin_older(
                    _replicas_of([each for each in answers if each.status == 409]), message, name
                )
        return [answer for answer in answers if answer.status != 409] or answers

    async def pass_on_pin(self, tenant: str, caller: ReplicaRequest, holder: Replica, name: str) -> None:
        """Spreads a pin whose tokens only `holder` knows. Without a shared store, it stays there."""
        async with self._locks[tenant]:
            others = [replica for replica in self._replicas if replica is not holder]
            if not await holder.catch_up(tenant, caller):
                return await _unpin_older(others, caller, name)
            for replica in others:
                replica.missed_changes[tenant] += 1
            await asyncio.gather(*(replica.catch_up(tenant, caller) for replica in others))

    async def unpin(self, tenant: str, message: ReplicaRequest) -> list[ReplicaReply]:
        async with self._locks[tenant]:
            answers = await ask_each(self._replicas, message)
            await self._propagate(tenant, message, _replicas_of(answers))
        # A replica answers 404 if the store told it of the deletion before we did.
        return [answer for answer in answers if answer.status != 404] or answers

    async def flush(self, tenant: str, message: ReplicaRequest) -> list[ReplicaReply]:
        answers = await ask_each(self._replicas, message)
        await self._propagate(tenant, message, _replicas_of(answers))
        return answers

    async def _propagate(self, tenant: str, message: ReplicaRequest, reached: list[Replica]) -> bool:
        """Returns whether the store has the change. Raises if a replica missed it and there is no store.

        Each replica also tells the others through the store. If that notice arrived late, it would undo what
        the client does next. So all replicas write their notices now, and then all read the others'.
        """
        has_store = False
        for _ in ("write", "read"):
            exchanged = await asyncio.gather(*(replica.catch_up(tenant, message) for replica in reached))
            has_store = has_store or any(exchanged)
            if not has_store:
                break
        absent = [each for each in self._replicas if each not in reached and not each.is_misconfigured]
        if has_store:
            for replica in absent:
                replica.missed_changes[tenant] += 1
        if not reached:
            raise EngineError(NO_REPLICA)
        if absent and not has_store:
            urls, count = " ".join(replica.url for replica in absent), len(reached) + len(absent)
            _log.warning("trunkline: a pin or a flush has not reached %s", urls)
            problem = f"this has reached only {len(reached)} of {count} replicas"
            raise EngineError(f"{problem}: send it again later")
        return has_store


def _replicas_of(answers: Sequence[ReplicaReply]) -> list[Replica]:
    return [answer.replica for answer in answers]


async def _unpin_older(replicas: Sequence[Replica], caller: ReplicaRequest, name: str) -> None:
    """Removes the name's old pin from replicas that did not get its new one."""
    await ask_each(replicas, caller.with_route("DELETE", "/v1/prefixes", urlencode({"name": name})))
