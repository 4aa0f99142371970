"""Python runs this as each of the soak's servers starts.

It shrinks the bounded memories of recent text, so that they fill during warm-up rather than over hours.
"""

from trunkline.cache import recent
from trunkline.text import stretches

recent.MAX_NODES //= 64
stretches.MAX_BYTES //= 256
