import gc
import weakref

from trunkline.engine.garbage import StepGarbageCollector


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
