"""The table of families: which wiring function builds the model for each `model_type`."""

from collections.abc import Callable
from dataclasses import replace

from trunkline.models.families.gemma3 import gemma3
from trunkline.models.families.lfm2 import lfm2
from trunkline.models.families.llama import llama, qwen2
from trunkline.models.families.qwen3 import qwen3
from trunkline.models.families.qwen3_5 import qwen3_5
from trunkline.models.interface import Model
from trunkline.models.loader import LayerLoader
from trunkline.models.tensor_names import StandardNames
from trunkline.models.weights import StoredWeights
from trunkline.sources.config import GENERIC, ModelConfig


def _generic(load: LayerLoader) -> Model:
    from trunkline.models.families.generic import Generic  # transformers' models take seconds to import

    return Generic(load)


def _wired(wiring: Callable[[LayerLoader], Model]) -> Callable[[LayerLoader], Model]:
    def load_model(load: LayerLoader) -> Model:
        if isinstance(weights := load.weights, StoredWeights):
            load = replace(load, weights=StandardNames(weights, load.config))
        return wiring(load)

    return load_model


_WIRINGS: dict[str, Callable[[LayerLoader], Model]] = {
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
    """Refuses what only transformers' layers can show. `read_config` has checked a wired family already."""
    if config.family == GENERIC:
        from trunkline.models.families.generic import check_layers

        check_layers(config)
