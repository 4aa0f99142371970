"""Chooses a request's replica: the one that has its prompt's beginning, unless that one is overloaded."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from trunkline.errors import EngineError
from trunkline.fleet.affinity import HASH_BYTES, Affinity, Signature
from trunkline.fleet.replica import NO_REPLICA, Replica, ReplicaReply, ReplicaRequest, UnreachableError

_FOLLOWED_SHARE = 0.25  # of a prompt: a match this long is worth a busier replica
_LEAST_BLOCKS = 4  # a shorter match is a stock opening, which would draw every new conversation
_OVERLOAD_REQUESTS = 2  # over the mean
_OVERLOAD_RATIO = 1.5
_MOST_LOSSES = 3  # or a request that brought replicas down would visit them all


class Balancer:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._affinity = Affinity()
        self._clock = count(1)
        self._last_new_prompt = dict.fromkeys(replicas, 0)

    def choose(self, candidates: Sequence[Replica], signature: Signature | None) -> Replica:
        """Changes nothing, so an explanation goes where its request would.

        Without a signature it is the first that is ready, so that answers such as /v1/models stay the same.
        """
        candidates = [replica for replica in candidates if replica.is_ready] or candidates
        if signature is None:
            return candidates[0]
        shared = {replica: self._shared_blocks(replica, signature) for replica in candidates}
        mean = sum(replica.open_requests for replica in candidates) / len(candidates)
        most_requests = max(mean + _OVERLOAD_REQUESTS, mean * _OVERLOAD_RATIO)

        def rank(replica: Replica) -> tuple[int, ...]:
            follows = _is_followed(shared[replica], signature) and replica.open_requests <= most_requests
            blocks = shared[replica]
            return -blocks * follows, replica.open_requests, -blocks, self._last_new_prompt[replica]

        return min(candidates, key=rank)

    def note_sent(self, replica: Replica, signature: Signature) -> None:
        if not _is_followed(self._shared_blocks(replica, signature), signature):
            self._last_new_prompt[replica] = next(self._clock)
        self._affinity.remember(replica, signature)

    @asynccontextmanager
    async def open(
        self, tenant: str, message: ReplicaRequest, signature: Signature | None, *, caches: bool = False
    ) -> AsyncIterator[tuple[Replica, aiohttp.ClientResponse]]:
        """Tries each replica until one has the room and the health to answer."""
        untried = [replica for replica in self.replicas if not replica.is_misconfigured]
        refusal: ReplicaReply | None = None
        losses = 0
        while untried and losses < _MOST_LOSSES:
            replica = self.choose(untried, signature)
            untried.remove(replica)
            if not await replica.is_current(tenant, message):
                continue
            if signature and caches:
                self.note_sent(replica, signature)
            is_handed_over = False
            try:
                async with replica.open(message) as response:
                    if response.status not in (429, 503):
                        is_handed_over = True
                        yield replica, response
                        return
                    answer = await replica.read(response)
            except UnreachableError as error:
                if is_handed_over:
                    raise
                losses += not isinstance(error.__cause__, aiohttp.ClientConnectorError)
                continue
            if not refusal or answer.status == 429:  # a full queue says more than a drain elsewhere
                refusal = answer
        raise RefusedError(refusal) if refusal else EngineError(NO_REPLICA)

    def _shared_blocks(self, replica: Replica, signature: Signature) -> int:
        blocks = self._affinity.shared_blocks(replica, signature)
        return blocks if blocks >= _LEAST_BLOCKS or _is_followed(blocks, signature) else 0


class RefusedError(Exception):
    """Carries a replica's own refusal to the client."""

    def __init__(self, answer: ReplicaReply) -> None:
        self.answer = answer


def _is_followed(blocks: int, signature: Signature) -> bool:
    return blocks > 0 and blocks >= _FOLLOWED_SHARE * len(signature.hashes) / HASH_BYTES
