"""Tells language, embedding and rerank models apart by their small files."""

import re
from pathlib import Path
from typing import Any, Literal, TypeAlias

from trunkline.errors import StartupError
from trunkline.sources.files import read_json
from trunkline.sources.gguf.choosing import gguf_models
from trunkline.sources.repository import Repository

RetrievalKind: TypeAlias = Literal["embedding", "rerank"]
ModelKind: TypeAlias = Literal["language", RetrievalKind]

_CONFIG, _PIPELINE_CONFIG = "config.json", "config_sentence_transformers.json"
_KIND_BY_PIPELINE: dict[str, ModelKind] = {"SentenceTransformer": "embedding", "CrossEncoder": "rerank"}
_ENCODER_TYPE = re.compile(r"bert|^(mpnet|electra|ernie|longformer|big_bird|roformer)$")
_DECODER_CLASS = re.compile(r"(ForCausalLM|LMHeadModel)$")
_HEADLESS_CLASS = re.compile(r"(Model|ForMaskedLM|ForPreTraining)$")  # a pretraining head is left out


def model_kind(name: str) -> ModelKind:
    """Downloads no weights. Whether a language model can be run is found out when it is loaded."""
    if Path(name).expanduser().is_file():
        return "language"
    repository = Repository.open(name)
    has_tag = repository.model != name
    if has_tag or (gguf_models(repository.names) and _CONFIG not in repository.names):
        return "language"
    wanted = [each for each in (_CONFIG, _PIPELINE_CONFIG, "modules.json") if each in repository.names]
    folder = repository.fetch(wanted)
    # A decoder that embeds or reranks has the config.json of the language model that it was made from.
    if "modules.json" in wanted:
        return _pipeline_kind(
            name, read_json(folder / _PIPELINE_CONFIG) if _PIPELINE_CONFIG in wanted else {}
        )
    return _architecture_kind(name, read_json(folder / _CONFIG)) if _CONFIG in wanted else "language"


def check_generates(name: str, path: Path) -> None:
    """Refuses an embedding or rerank model that was given as MODEL. `path` is its folder or its GGUF file."""
    config = read_json(path / _CONFIG) if (path / _CONFIG).is_file() else {}
    if config.get("architectures") and (kind := _architecture_kind(name, config)) != "language":
        raise StartupError(
            f"{name} cannot generate text. Serve it beside a language model, with --extra-model {kind}={name}"
        )


def _pipeline_kind(name: str, config: dict[str, Any]) -> ModelKind:
    pipeline = str(config.get("model_type", "SentenceTransformer"))
    if pipeline not in _KIND_BY_PIPELINE:
        raise StartupError(f"{name} is a {pipeline} model. Only models with one vector for a text can embed.")
    return _KIND_BY_PIPELINE[pipeline]


def _architecture_kind(name: str, config: dict[str, Any]) -> ModelKind:
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures and isinstance(architectures, list) else "Model"
    if architecture.endswith("ForSequenceClassification"):
        return "rerank"
    if _DECODER_CLASS.search(architecture) or not _ENCODER_TYPE.search(str(config.get("model_type"))):
        return "language"
    if not _HEADLESS_CLASS.search(architecture):
        raise StartupError(f"{name} is a {architecture}, which is no language, embedding or rerank model")
    return "embedding"
