"""Keeps Python's cyclic garbage collector from ever walking the whole tree, which would stall a step."""

import gc

_MOST_OBJECTS = 20_000  # that one collection walks, give or take: a few milliseconds' worth
_ROUNDS = 16  # of the engine's loop, between collections


class StepGarbageCollector:
    """Collects between steps, and freezes what has lived long: no collection looks at that again.

    A frozen object is still freed when its last reference goes. So the cache and the scheduler break their
    own cycles, and a step makes none.
    """

    def __init__(self) -> None:
        gc.freeze()  # all that torch imported
        gc.set_threshold(10 * _MOST_OBJECTS)  # in the middle of a step, only as a last resort
        self._rounds = self._aged = 0

    def collect(self) -> None:
        self._rounds += 1
        if self._rounds % _ROUNDS:
            return
        self._aged += _count_objects(0)
        self._aged -= gc.collect(0)
        if self._aged > _MOST_OBJECTS:
            gc.collect()
            self._aged = _count_objects(None)
            if self._aged > _MOST_OBJECTS // 2:
                gc.freeze()
                self._aged = 0


def _count_objects(generation: int | None) -> int:
    """No other thread may run while the list exists: growing a tuple fails if the list refers to it too.

    So the list is made, counted and freed inside one call to C.
    """
    return sum(map(len, map(gc.get_objects, [generation])))
