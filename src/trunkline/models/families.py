"""Which wiring runs which `model_type`."""

from collections.abc import Callable

from trunkline.models.config import GENERIC
from trunkline.models.gemma3 import gemma3
from trunkline.models.interface import Model
from trunkline.models.layers import Loader
from trunkline.models.lfm2 import lfm2
from trunkline.models.llama import llama, qwen2
from trunkline.models.qwen3 import qwen3
from trunkline.models.qwen3_5 import qwen3_5


def _generic(load: Loader) -> Model:
    from trunkline.models.generic import Generic  # transformers' models take seconds to import

    return Generic(load)


FAMILIES: dict[str, Callable[[Loader], Model]] = {
    "llama": llama,
    "mistral": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "gemma3_text": gemma3,
    "lfm2": lfm2,
    "qwen3_5_text": qwen3_5,
    GENERIC: _generic,
}
