"""Revisions: how a change to Trunkline retires the KV that earlier versions stored.

Stored KV outlives the code that computed it. When a fix changes what a model computes, or the layout of the
pools changes, give the change a name here. The name enters the fingerprint of the models that it affects,
and all others keep their fingerprint and their stored KV. Never edit, reorder or remove a name.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.files import read_json
from trunkline.sources.hub import SHARD_INDEX, WHOLE_WEIGHTS

EVERY_MODEL: list[str] = []  # such as "layout 2"
# By `ModelConfig.family`, or "eagle3" for heads.
BY_FAMILY: dict[str, list[str]] = {
    # Those whose keys and values have one size once ran on the generic path, with every head in the cache.
    "deepseek_v3": ["latent"],
    "glm4_moe_lite": ["latent"],
}


def family_revisions(family: str) -> list[str]:
    return EVERY_MODEL + BY_FAMILY.get(family, [])


def folder_revisions(folder: Path) -> list[str]:
    """Fixes that affect only folders with certain files or options."""
    return weight_file_revisions(folder) + _option_revisions(read_json(folder / "config.json"))


def weight_file_revisions(folder: Path) -> list[str]:
    """The earlier rule preferred an index, and otherwise took each tensor from the last file that had it."""
    if "transformers_weights" in read_json(folder / "config.json"):
        return ["named weights"]
    names = sorted(path.name for path in folder.glob("*.safetensors"))
    if (index := folder / SHARD_INDEX).is_file():
        with suppress(StartupError, AttributeError, TypeError):  # with a damaged index, nothing ever ran
            shards = set(read_json(index).get("weight_map", {}).values())
            if WHOLE_WEIGHTS in names and shards != {WHOLE_WEIGHTS}:
                return ["whole weights"]
        return []
    chosen = [name for name in names if name.startswith("model")]
    if WHOLE_WEIGHTS in names:
        chosen = [WHOLE_WEIGHTS]
    return ["chosen weights"] if chosen and chosen[-1] != names[-1] else []


def _option_revisions(raw: dict[str, Any]) -> list[str]:
    """Options that were once read differently than transformers reads them."""
    options = raw.get("text_config") or raw
    kind, original = options.get("model_type"), "original_max_position_embeddings"
    scaling = options.get("rope_scaling") or options.get("rope_parameters") or {}
    has_two_originals = original in scaling and raw.get(original) not in (None, scaling[original])
    has_windows = options.get("layer_types") and options.get("use_sliding_window")
    affected = {
        "rope_scaling": kind == "llama" and options.get("rope_parameters") not in (None, {}, scaling),
        original: kind == "llama" and has_two_originals,
        "attention_bias": kind in ("mistral", "ministral", "qwen2", "lfm2") and options.get("attention_bias"),
        "layer_types": kind == "qwen3_moe" and has_windows,
    }
    return [name for name, applies in affected.items() if applies]
