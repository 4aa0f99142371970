"""Seeded traffic of several shapes, and a driver that plays it through the real cache."""

import heapq
from array import array
from collections import deque
from itertools import accumulate
from random import Random

from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.records import Namespace

BARRIER = None  # between prompts: everything in flight ends first


class Writer(Random):
    def text(self, length):
        """Tokens that are all but sure to differ from any others, from the first on."""
        return array("i", [self.getrandbits(31)]) * length

    def about(self, length):
        return self.text(1 + int(length * min(8, self.lognormvariate(-0.3, 0.8))))


def multiturn(seed, turn=64, clients=80, rounds=10):
    writer = Writer(seed)
    histories = [array("i") for _ in range(clients)]
    for _ in range(rounds):
        for history in writer.sample(histories, clients):
            history += writer.text(turn)
            yield history[:]
            history += writer.text(1)
        yield BARRIER


def documents(seed, requests, count=400, skew=0.9, shift_every=None, question=20):
    """Questions about documents of Zipf popularity, which are all replaced every so often."""
    writer = Writer(seed)
    weights = list(accumulate((rank + 1) ** -skew for rank in range(count)))
    for index in range(requests):
        if index % (shift_every or requests) == 0:
            library = [writer.about(200) for _ in range(count)]
        yield writer.choices(library, cum_weights=weights)[0] + writer.about(question)


def scans(seed, requests):
    """Questions about a few documents, broken by bursts of prompts that never come again."""
    writer = Writer(seed + 1000)
    for index, prompt in enumerate(documents(seed, requests, count=60, skew=0.3)):
        yield writer.about(200) if index % 300 >= 200 else prompt


def loop(seed, requests, count=150):
    writer = Writer(seed)
    library = [writer.about(200) for _ in range(count)]
    for index in range(requests):
        yield library[index % count] + writer.about(10)


def chats(seed, requests, think=60, spread=1.0, goes_on=0.75):
    """Each turn is the last with the same chance, so the turn count says nothing."""
    writer = Writer(seed)
    systems = [writer.about(60) for _ in range(4)]
    due = []
    for now in range(requests):
        history = heapq.heappop(due)[2] if due and due[0][0] <= now else writer.choice(systems)
        history = history + writer.about(50)
        yield history
        if writer.random() < goes_on and len(history) < 1500:
            heapq.heappush(due, (now + think * writer.lognormvariate(0, spread), now, history))


def agents(seed, requests):
    """Quick tool calls that pile up a long context, which is then abandoned."""
    return chats(seed, requests, think=12, spread=0.6, goes_on=0.93)


def sessions(seed, requests):
    """A few questions about each document within a while. Sizes vary a hundredfold."""
    writer = Writer(seed)
    asked = []
    while len(asked) < requests:
        document, now = writer.about(writer.choice([8, 200, 400])), writer.uniform(0, requests)
        for _ in range(writer.choice([1, 1, 2, 5, 12])):
            asked.append((now, document + writer.about(6)))
            now += writer.expovariate(1 / 100)
    return [prompt for _, prompt in sorted(asked)]


def recency(seed, requests):
    """The more lately a document was used the likelier it is next, so LRU is the best there is."""
    writer = Writer(seed)
    stack = []
    for _ in range(requests):
        depth = int(writer.expovariate(1 / 60))
        known = depth < len(stack) and writer.random() < 0.8
        stack.insert(0, stack.pop(depth) if known else writer.about(200))
        yield stack[0]


def changing(seed, requests):
    """Traffic that rewards keeping the old, then traffic that rewards keeping the new, and so on."""
    for shape in (loop, recency, documents, chats):
        seed += 100
        yield from shape(seed, requests // 4)


def open_cache(policy, device, **options):
    return PrefixCache(policy, lambda: 0.0, device_tokens=device, **options)


def play(cache, prompts, in_flight=1, tenant="", **options):
    """Returns the cached and total tokens of each prompt."""
    paths, counts = deque(), []
    for prompt in [*prompts, BARRIER]:
        while len(paths) > (in_flight - 1 if prompt else 0):
            cache.release(paths.popleft())
        if prompt:
            reuse = ReuseRecord()
            paths.append(cache.acquire(Namespace(tenant, ""), prompt, reuse, **options))
            paths[-1].advance(len(prompt))
            cache.placement.copies.clear()
            counts.append((reuse.device + reuse.host, len(prompt)))
    return counts


def hit_rate(counts):
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)
