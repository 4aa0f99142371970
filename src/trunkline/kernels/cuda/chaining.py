"""Lets a kernel start while the one before it ends (programmatic dependent launch, from Hopper on).

A decode step is some 300 kernels of a few microseconds each, so the gaps between them count.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Options = dict[str, bool]  # of a launch: whether it is chained


@triton.jit
def follow_previous(CHAINED: tl.constexpr):
    """Every program calls this before it touches anything that an earlier kernel writes or reads."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
