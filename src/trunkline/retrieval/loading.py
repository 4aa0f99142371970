"""Loads a model with sentence-transformers, and refuses one that would give wrong answers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from trunkline.errors import StartupError
from trunkline.retrieval.files import download
from trunkline.retrieval.models import Embedder, Reranker
from trunkline.settings import Settings
from trunkline.sources.kinds import ModelKind

_NEEDS_CODE = "it needs code of its own, which Trunkline never runs"


def load_model(settings: Settings, kind: ModelKind) -> Embedder | Reranker:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    folder, _ = download(settings.model)
    try:
        return _load(folder, kind, _choose_device(settings))
    except Exception as error:  # the libraries raise errors of every type
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = _NEEDS_CODE
        raise StartupError(f"cannot load {settings.model}: {reason}") from None


def _choose_device(settings: Settings) -> str:
    if settings.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return settings.device


def _load(folder: Path, kind: ModelKind, device: str) -> Embedder | Reranker:
    options: dict[str, Any] = {
        "device": device,
        "local_files_only": True,
        "trust_remote_code": False,
        # These override the model's files, which could ask for a kernel from the hub or a full unpickler.
        "model_kwargs": {
            "attn_implementation": None,
            "weights_only": True,
            "dtype": "float32" if device == "cpu" else "auto",
        },
    }
    if kind == "embedding":
        encoder = SentenceTransformer(str(folder), **options)
        _check_network(encoder.transformers_model, unused="pooler.")
        return Embedder(encoder)
    scorer = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **options)
    if scorer.num_labels != 1:
        raise ValueError(f"it is a classifier with {scorer.num_labels} labels, and a rerank model has one")
    _check_network(scorer.transformers_model)
    return Reranker(scorer)


def _check_network(network: transformers.PreTrainedModel | None, unused: str | None = None) -> None:
    """transformers runs a model that has its own code as the nearest that it knows, and makes up weights."""
    if network is None:
        return
    # A decoder's own code may lift the causal mask, and no weight would show it.
    has_code = any(name.startswith("AutoModel") for name in getattr(network.config, "auto_map", ()))
    if has_code and network.config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(_NEEDS_CODE)
    missing = sorted(
        name
        for name, weight in network.named_parameters()
        if not getattr(weight, "_is_hf_initialized", False) and not (unused and name.startswith(unused))
    )
    if missing:
        raise ValueError(f"its weights lack {missing[0]}, which a {type(network).__name__} needs")
