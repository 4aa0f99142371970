"""Python runs this as each of the soak's servers starts.

It shrinks the bounded memories of recent requests, so that they fill during warm-up rather than over hours.
"""

from trunkline.cache import recent
from trunkline.text import stretches

recent.MAX_NODES //= 64
stretches.MAX_BYTES //= 256
_open_stretches = stretches.Stretches.__init__


def _with_a_small_word_cache(self, backend):
    backend.model._resize_cache(100)  # the library keeps 10,000 words, which is over 20 MB of the soak's
    _open_stretches(self, backend)


stretches.Stretches.__init__ = _with_a_small_word_cache
