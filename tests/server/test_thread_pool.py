import asyncio
import threading
from types import SimpleNamespace

import pytest

from trunkline.server.http.body import BodyReader

CHAT = b'{"messages": "%b"}'


def request(body):
    async def stream():
        yield body

    return SimpleNamespace(headers={}, stream=stream)


@pytest.mark.parametrize(
    ("slow", "quick", "tenant"),
    [
        (CHAT % b"", CHAT % b"", "other"),
        (CHAT % (b" " * 2**21), CHAT % (b" " * 2**21), "other"),
        (CHAT % (b" " * 10**6), CHAT % b"", "same"),
        (b'{"messages": "", "response_format": {}}', CHAT % b"", "same"),
    ],
    ids=["another tenant's", "another tenant's huge ones", "larger ones", "schemas"],
)
def test_a_body_does_not_wait_for_slow_ones_of_another_tenant_or_kind(slow, quick, tenant):
    async def run():
        reader, release = BodyReader(), threading.Event()
        held = [
            asyncio.create_task(reader.read(request(slow), "same", lambda _: release.wait()))
            for _ in range(40)
        ]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(reader.read(request(quick), tenant, list), 60) == ["messages"]
            assert not any(task.done() for task in held)
        finally:
            release.set()
        assert all(await asyncio.gather(*held))

    asyncio.run(run())
