"""The readings that have yet to start."""

from collections import deque

from trunkline.messages import MAX_READINGS, ReadAheadRequest

_MAX_TOKENS = 2**22  # for each tenant


class Backlog:
    """Tenants alternate, and each loses only its own oldest when it has too many."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[ReadAheadRequest]] = {}  # by tenant, the next to be served first

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, reading: ReadAheadRequest) -> None:
        line = self._lines.setdefault(reading.namespace.tenant, deque(maxlen=MAX_READINGS))
        line.append(reading)
        tokens = sum(len(each.prompt) for each in line)
        while tokens > _MAX_TOKENS and len(line) > 1:
            tokens -= len(line.popleft().prompt)

    def take(self) -> ReadAheadRequest:
        tenant = next(iter(self._lines))
        line = self._lines.pop(tenant)
        reading = line.popleft()
        if line:
            self._lines[tenant] = line
        return reading

    def forget(self, tenant: str) -> None:
        self._lines.pop(tenant, None)

    def clear(self) -> None:
        self._lines.clear()
