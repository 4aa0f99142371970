"""Which wiring runs which `model_type`."""

from collections.abc import Callable

from trunkline.models.interface import Model
from trunkline.models.layers import Loader
from trunkline.models.llama import Llama

FAMILIES: dict[str, Callable[[Loader], Model]] = {"llama": Llama}
