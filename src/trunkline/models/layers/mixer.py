"""The base of the layers that mix a sequence's tokens: attention and recurrences."""

from abc import ABC, abstractmethod

from torch import Tensor

from trunkline.models.caches import KvCache, RecurrentCache
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.projection import Projection
from trunkline.models.layers.rope import Rope


class Mixer(ABC):
    cache: KvCache | RecurrentCache
    output: Projection
    rope: Rope | None = None
    owns_cache = True  # or else it only reads an earlier layer's

    @abstractmethod
    def mix(self, x: Tensor, step: ForwardContext) -> Tensor:
        """Updates the cache, and returns the input of `output`."""

    def update_cache(self, x: Tensor, step: ForwardContext) -> object:
        """All that has to be done for rows whose results are not wanted."""
        return self.mix(x, step)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return self.output(self.mix(x, step))
