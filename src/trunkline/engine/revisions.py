"""What a fingerprint must say beyond the files' contents.

Stored state outlives the code that computed it. Where the same files once gave other state than they do now,
a revision enters the fingerprint. Every other model keeps the fingerprint that it had, and so its state.
"""

from contextlib import suppress
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.runner.loading import read_model_config
from trunkline.settings import Settings
from trunkline.sources.config import ModelConfig
from trunkline.sources.hub import SHARD_INDEX, WHOLE_WEIGHTS, read_json
from trunkline.speculation.head_config import LAYER_IDS, read_head_config
from trunkline.speculation.head_weights import HeadWeights


def revisions(settings: Settings, folder: Path, drafts_from: Path | None) -> dict[str, str]:
    found = {"model": _weights(folder) + _options(folder)}
    if drafts_from and settings.speculate == "eagle3":
        model, dummy = read_model_config(folder), settings.load_format == "dummy"
        found["drafter"] = _weights(drafts_from) + _head(drafts_from, model, dummy)
    elif drafts_from:
        found["drafter"] = _weights(drafts_from) + _options(drafts_from)
    return {f"{part} revisions": ", ".join(names) for part, names in found.items() if names}


def _weights(folder: Path) -> list[str]:
    """An index was once preferred, and without one the last file in order that held a tensor."""
    if "transformers_weights" in read_json(folder / "config.json"):
        return ["named weights"]
    names = sorted(path.name for path in folder.glob("*.safetensors"))
    if (index := folder / SHARD_INDEX).is_file():
        with suppress(StartupError, AttributeError, TypeError):  # with a damaged index, nothing ever ran
            shards = set(read_json(index).get("weight_map", {}).values())
            return ["whole weights"] * (WHOLE_WEIGHTS in names and shards != {WHOLE_WEIGHTS})
        return []
    chosen = (
        [WHOLE_WEIGHTS] if WHOLE_WEIGHTS in names else [name for name in names if name.startswith("model")]
    )
    return ["chosen weights"] * bool(chosen and chosen[-1] != names[-1])


def _options(folder: Path) -> list[str]:
    raw = read_json(folder / "config.json")
    options = raw.get("text_config") or raw
    kind = options.get("model_type")
    scaling = options.get("rope_scaling") or options.get("rope_parameters") or {}
    original = "original_max_position_embeddings"
    changed = {
        "rope_scaling": kind == "llama" and options.get("rope_parameters") not in (None, {}, scaling),
        original: kind == "llama"
        and original in scaling
        and raw.get(original) not in (None, scaling[original]),
        "attention_bias": kind in ("mistral", "ministral", "qwen2", "lfm2") and options.get("attention_bias"),
        "layer_types": kind == "qwen3_moe"
        and options.get("layer_types")
        and options.get("use_sliding_window"),
    }
    return [name for name, differs in changed.items() if differs]


def _head(folder: Path, model: ModelConfig, dummy: bool) -> list[str]:
    raw, config = read_json(folder / "config.json"), read_head_config(folder, model)
    speculators = "speculators_model_type" in raw
    options = raw | (raw.get("transformer_layer_config" if speculators else "eagle_config") or {})
    once_read = tuple(layer + (not speculators) for layer in options.get(LAYER_IDS) or ())
    # A pickled head has no earlier state, and is too slow to read twice.
    tensors = HeadWeights(folder).names if not dummy and any(folder.glob("*.safetensors")) else ()
    changed = {
        f"taps {config.aux_layers}": config.aux_layers
        != (once_read or (2, model.layers // 2, model.layers - 3)),
        "fc_norm": config.fc_norm,
        "rope": config.rotary_dim != config.layer.heads.dim
        or "sliding_attention" in (options.get("rope_parameters") or {}),
        "key norm": "midlayer.self_attn.k_norm.weight" in tensors,
        "fc bias": "fc.bias" in tensors,
        "dummy names": dummy and speculators,  # random weights are drawn from their names
    }
    return [name for name, differs in changed.items() if differs]
