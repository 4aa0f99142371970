"""The table of families: which wiring function builds the model for each `model_type`."""

from collections.abc import Callable
from dataclasses import replace

from trunkline.models.families.deepseek import deepseek, deepseek_head
from trunkline.models.families.gemma3 import gemma3
from trunkline.models.families.gemma4 import gemma4
from trunkline.models.families.gpt_oss import gpt_oss
from trunkline.models.families.granite import granite
from trunkline.models.families.lfm2 import lfm2
from trunkline.models.families.llama import llama, qwen2
from trunkline.models.families.nemotron import nemotron
from trunkline.models.families.qwen3 import qwen3
from trunkline.models.families.qwen3_5 import qwen3_5, qwen3_5_head
from trunkline.models.interface import Model
from trunkline.models.loader import LayerLoader
from trunkline.models.multi_token import MultiTokenLayer
from trunkline.models.tensor_names import StandardNames
from trunkline.models.weights import StoredWeights
from trunkline.sources.config import GENERIC, ModelConfig


def _generic(load: LayerLoader) -> Model:
    from trunkline.models.families.generic import Generic  # transformers' models take seconds to import

    return Generic(load)


def with_standard_names(load: LayerLoader) -> LayerLoader:
    weights = load.weights
    return (
        replace(load, weights=StandardNames(weights, load.config))
        if isinstance(weights, StoredWeights)
        else load
    )


def _wired(wiring: Callable[[LayerLoader], Model]) -> Callable[[LayerLoader], Model]:
    return lambda load: wiring(with_standard_names(load))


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
    "qwen3_5_moe_text": qwen3_5,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek,
    "glm4_moe_lite": deepseek,
    "granitemoehybrid": granite,
    "nemotron_h": nemotron,
}
FAMILIES = {family: _wired(wiring) for family, wiring in _WIRINGS.items()} | {GENERIC: _generic}
MULTI_TOKEN_HEADS: dict[str, Callable[[LayerLoader], MultiTokenLayer]] = {
    "qwen3_5_text": qwen3_5_head,
    "qwen3_5_moe_text": qwen3_5_head,
    "deepseek_v3": deepseek_head,
    "glm4_moe_lite": deepseek_head,
}


def check_without_weights(config: ModelConfig) -> None:
    """Refuses what only transformers' layers can show. `read_config` has checked a wired family already."""
    if config.family == GENERIC:
        from trunkline.models.families.generic import check_layers

        check_layers(config)
