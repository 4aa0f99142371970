"""Chooses a request's replica: the one that has its prompt's prefix, unless that one is overloaded."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from trunkline.errors import EngineError
from trunkline.fleet.affinity import HASH_BYTES, Affinity, Signature
from trunkline.fleet.replica import NO_REPLICA, Replica, ReplicaReply, ReplicaRequest, UnreachableError

_GOOD_MATCH_SHARE = 0.25  # of a prompt: a match this long is worth a busier replica
_MIN_BLOCKS = 4  # a shorter match is a stock opening, which would attract every new conversation
_OVERLOAD_REQUESTS = 2  # over the mean
_OVERLOAD_RATIO = 1.5
_MAX_LOSSES = 3  # or else a request that crashes replicas would crash them all


class Balancer:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._affinity = Affinity()
        self._clock = count(1)
        self._last_new_prompt = dict.fromkeys(replicas, 0)

    def choose(self, candidates: Sequence[Replica], signature: Signature | None) -> Replica:
        """Has no side effects, so /v1/cache/explain goes where the request itself would.

        Without a signature it picks the first ready replica, so that replies such as /v1/models never vary.
        """
        candidates = [replica for replica in candidates if replica.is_ready] or candidates
        if signature is None:
            return candidates[0]
        shared = {replica: self._shared_blocks(replica, signature) for replica in candidates}
        mean = sum(replica.open_requests for replica in candidates) / len(candidates)
        max_requests = max(mean + _OVERLOAD_REQUESTS, mean * _OVERLOAD_RATIO)

        def rank(replica: Replica) -> tuple[int, ...]:
            blocks = shared[replica]
            is_preferred = _is_good_match(blocks, signature) and replica.open_requests <= max_requests
            return -blocks * is_preferred, replica.open_requests, -blocks, self._last_new_prompt[replica]

        return min(candidates, key=rank)

    def note_sent(self, replica: Replica, signature: Signature) -> None:
        if not _is_good_match(self._shared_blocks(replica, signature), signature):
            self._last_new_prompt[replica] = next(self._clock)
        self._affinity.remember(replica, signature)

    @asynccontextmanager
    async def open(
        self, message: ReplicaRequest, signature: Signature | None, *, caches: bool = False
    ) -> AsyncIterator[tuple[Replica, aiohttp.ClientResponse]]:
        """Sends the request to one replica after another, until one is neither full nor unavailable."""
        untried = [replica for replica in self.replicas if not replica.is_misconfigured]
        refusal: ReplicaReply | None = None
        # A replica may lack a pin that others have: it had no room for it, or it expired there.
        refusals = (404, 429, 503) if signature and signature.names_pin else (429, 503)
        losses = 0
        while untried and losses < _MAX_LOSSES:
            replica = self.choose(untried, signature)
            untried.remove(replica)
            if not await replica.is_current(message):
                continue
            if signature and caches:
                self.note_sent(replica, signature)
            is_handed_over = False
            try:
                async with replica.open(message) as response:
                    if response.status not in refusals:
                        is_handed_over = True
                        yield replica, response
                        return
                    answer = await replica.read(response)
            except UnreachableError as error:
                if is_handed_over:
                    raise
                losses += not isinstance(error.__cause__, aiohttp.ClientConnectorError)
                continue
            if not refusal or answer.status == 429 or refusal.status == 404:  # the most informative one
                refusal = answer
        raise RefusedError(refusal) if refusal else EngineError(NO_REPLICA)

    def _shared_blocks(self, replica: Replica, signature: Signature) -> int:
        blocks = self._affinity.shared_blocks(replica, signature)
        return blocks if blocks >= _MIN_BLOCKS or _is_good_match(blocks, signature) else 0


class RefusedError(Exception):
    """Passes a replica's error reply on to the client."""

    def __init__(self, answer: ReplicaReply) -> None:
        self.answer = answer


def _is_good_match(blocks: int, signature: Signature) -> bool:
    return blocks > 0 and blocks >= _GOOD_MATCH_SHARE * len(signature.hashes) / HASH_BYTES
