"""The shapes of a model's layers, in one vocabulary for every family and kind of file."""

import math
from typing import NamedTuple

# The types of layers, as transformers names them. The last two have no attention or recurrence at all.
FULL, SLIDING, LINEAR, CONVOLUTION = "full_attention", "sliding_attention", "linear_attention", "conv"
MLP_ONLY, EXPERTS_ONLY = "mlp", "moe"


class Heads(NamedTuple):
    query: int
    key_value: int
    dim: int


class ExpertsShape(NamedTuple):
    """`kernels.interface.Routing` explains the routing."""

    routed: int  # how many experts there are to choose from
    top_k: int
    inner: int
    dense_layers: frozenset[int] = frozenset()  # which have an MLP instead
    shared_inner: int = 0  # of the MLP that every token goes through too
    latent: int = 0  # the width to which the experts' inputs and outputs are narrowed, if any
    rescale: bool = True
    scale: float = 1
    is_sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1

    def fault(self) -> str | None:
        count, groups = self.routed, self.groups
        if groups != 1 and (not 0 < self.top_groups <= groups <= count // 2 or count % groups):
            return f"chooses {self.top_groups} of {groups} groups of its {count} experts"
        if not 0 < self.top_k <= (allowed := count // groups * min(groups, self.top_groups)):
            return f"sends each token to {self.top_k} of {allowed} experts"
        return None


class LatentShape(NamedTuple):
    """Latent attention. A query or key has `plain_dim` elements, then `rotary_dim` that RoPE turns."""

    rank: int  # of the latent, from which the rest of the keys and all values follow
    query_rank: int  # 0 if queries come straight from the hidden state
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool = True  # whether RoPE pairs neighbours

    def fault(self) -> str | None:
        if self.rotary_dim % 2 or self.rank % 2 or min(self.rank, self.plain_dim, self.rotary_dim) <= 0:
            return f"has a latent of {self.rank}, and keys of {self.plain_dim} + {self.rotary_dim} elements"
        return None


class MambaShape(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    has_convolution_bias: bool = True
    step_limits: tuple[float, float] = (0, math.inf)

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return self.inner + 2 * self.groups * self.state_dim

    def fault(self) -> str | None:
        if not 0 < self.groups <= self.heads or self.heads % self.groups:
            return f"has {self.heads} Mamba heads in {self.groups} groups"
        if not self.step_limits[0] <= self.step_limits[1]:
            return f"has time_step_limit {list(self.step_limits)}, which is not a range"
        return taps_fault(self.taps)


class LayerShapes(NamedTuple):
    """What only some families have."""

    experts: ExpertsShape | None = None
    latent: LatentShape | None = None
    mamba: MambaShape | None = None


def taps_fault(taps: int) -> str | None:
    return None if 2 <= taps <= 4 else f"has convolutions of {taps} taps; Trunkline runs 2 to 4"
