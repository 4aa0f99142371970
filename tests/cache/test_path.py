from array import array

from trunkline.cache.eviction.interface import Lru
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.records import Namespace


def test_a_span_behind_the_frontier_does_not_move_it_back():
    cache = PrefixCache(Lru(), lambda: 0.0, device_tokens=50)
    path = cache.acquire(Namespace(), array("i", range(40)), ReuseRecord())
    path.advance(11)
    path.advance(3)
    assert (path.frontier()[0], path.reuse.computed) == (11, 11)
