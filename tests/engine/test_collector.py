import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

from trunkline.engine.garbage import StepGarbageCollector, _count_objects


class Loop:
    def __init__(self):
        self.itself = self


def test_collections_never_walk_all_that_is_kept_and_still_find_new_garbage():
    threshold, kept = gc.get_threshold(), []
    try:
        collector = StepGarbageCollector()
        for _ in range(640):
            kept.append([[] for _ in range(300)])
            collector.collect()
        walked = len(gc.get_objects())
        garbage = weakref.ref(Loop())
        for _ in range(16):
            collector.collect()
    finally:
        gc.unfreeze()
        gc.set_threshold(*threshold)
    assert walked < 640 * 300 / 5
    assert garbage() is None


def test_counting_objects_does_not_break_another_threads_tuple():
    def build():
        return sum(len(tuple(number for number in range(500))) for _ in range(4000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    gc.freeze()
    try:
        with ThreadPoolExecutor(1) as thread:
            built = thread.submit(build)
            while not built.done():
                _count_objects(None)
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
    assert built.result() == 500 * 4000
