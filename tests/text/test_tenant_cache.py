from trunkline.records import Namespace
from trunkline.text import tenant_cache

ANN = Namespace("ann")


def test_the_least_recently_used_entry_goes_when_either_limit_is_passed(monkeypatch):
    monkeypatch.setattr(tenant_cache, "_MAX_ENTRIES", 3)
    cache = tenant_cache.TenantCache(10, len)

    def keys_after(*values):
        for value in values:
            cache.put(ANN, value[0], value)
        return "".join(key for key in "abcdef" if cache.get(ANN, key))

    assert keys_after("a", "b", "c", "d") == "bcd"
    cache.get(ANN, "b")
    assert keys_after("e" * 9) == "be"
    assert keys_after("f" * 11) == "be"  # too large to keep, so it evicts nothing
