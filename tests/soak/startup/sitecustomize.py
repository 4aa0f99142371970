"""Python runs this as each of the soak's servers starts.

It shrinks the bounded memories of recent requests, so that they fill during warm-up rather than over hours.
It also shrinks the limits of grammars, so that one can outgrow them on a vocabulary of bytes.
"""

from llguidance import LLParserLimits

from trunkline.cache import recent
from trunkline.runner import matching
from trunkline.text import encoders, tokenization_cache

recent.MAX_NODES //= 64
matching._LIMITS = LLParserLimits(step_lexer_fuel=2000)
tokenization_cache.MAX_BYTES //= 256
_open_encoder = encoders.RawEncoder.__init__


def _with_a_small_word_cache(self, backend):
    backend.model._resize_cache(100)  # the library keeps 10,000 words, which is over 20 MB of the soak's
    _open_encoder(self, backend)


encoders.RawEncoder.__init__ = _with_a_small_word_cache
