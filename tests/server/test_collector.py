from unittest.mock import Mock

from trunkline.server.http import garbage


def test_a_full_collection_waits_for_a_light_heap_or_an_idle_server_but_not_for_ever(monkeypatch):
    gc, clock = Mock(**{"get_threshold.return_value": (700, 10, 10)}), Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(garbage, "gc", gc)
    monkeypatch.setattr(garbage, "time", clock)
    timer = garbage.IdleGarbageCollector()

    def collects(after_seconds, *, idle=False):
        gc.reset_mock()
        clock.monotonic.return_value += after_seconds
        timer.collect_if_due(idle=idle)
        return gc.collect.called

    assert [collects(1), collects(10)] == [False, True]
    reply = [float(number) for number in range(10**6)]
    assert [collects(10), collects(10, idle=True), collects(10), collects(601)] == [False, True, False, True]
    reply.clear()
    assert collects(10)
