"""Which wiring runs which `model_type`."""

import copy
from collections.abc import Callable

from trunkline.models.config import GENERIC, ModelConfig
from trunkline.models.gemma3 import gemma3
from trunkline.models.interface import Model
from trunkline.models.layers import Loader
from trunkline.models.layouts import UsualLayout
from trunkline.models.lfm2 import lfm2
from trunkline.models.llama import llama, qwen2
from trunkline.models.qwen3 import qwen3
from trunkline.models.qwen3_5 import qwen3_5
from trunkline.models.weights import StoredWeights


def _generic(load: Loader) -> Model:
    from trunkline.models.generic import Generic  # transformers' models take seconds to import

    return Generic(load)


def _wired(wiring: Callable[[Loader], Model]) -> Callable[[Loader], Model]:
    def load_model(load: Loader) -> Model:
        if isinstance(weights := load.weights, StoredWeights):
            load = copy.copy(load)
            load.weights = UsualLayout(weights, load.config)
        return wiring(load)

    return load_model


_WIRINGS: dict[str, Callable[[Loader], Model]] = {
    "llama": llama,
    "mistral": llama,
    "ministral": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "gemma3_text": gemma3,
    "lfm2": lfm2,
    "qwen3_5_text": qwen3_5,
}
FAMILIES = {family: _wired(wiring) for family, wiring in _WIRINGS.items()} | {GENERIC: _generic}


def check_without_weights(config: ModelConfig) -> None:
    """Refuses what only transformers' layers can show. `read_config` has judged a wired family already."""
    if config.family == GENERIC:
        from trunkline.models.generic import check_layers

        check_layers(config)
