"""The model's own multi-token head, as a head to draft with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.families.table import MULTI_TOKEN_HEADS
from trunkline.models.interface import Model
from trunkline.models.multi_token import MultiTokenLayer
from trunkline.sources.config import ModelConfig

# Where each kind of config states how many multi-token layers there are.
_COUNTS = ("multi_token_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers")


class MultiTokenHead:
    """It borrows the model's embedding and output matrices. Its features are the model's final states."""

    window: int | None = None

    def __init__(self, layer: MultiTokenLayer, model: Model) -> None:
        self._layer, self._model = layer, model
        self.cache, self.width = layer.cache, model.config.hidden_size
        self.aux_layers: tuple[int, ...] = (model.config.layers,)
        self.vocabulary: Sequence[int] = range(model.config.vocab_size)
        self.activations = model.embed(torch.zeros(1, dtype=torch.int32, device=layer.device)).dtype

    def fuse(self, features: Tensor) -> Tensor:
        return self._layer.model_norm(features)

    def store(self, states: Tensor, inputs: Tensor) -> None:
        self._layer.store(self._model.embed(inputs[0]), states, inputs)

    def step(self, states: Tensor, inputs: Tensor, attention: Any) -> tuple[Tensor, Tensor]:
        states = self._layer.step(self._model.embed(inputs[0]), states, inputs, attention)
        return states, self._model.logits(states)


def check_has_head(name: str, config: ModelConfig) -> None:
    """As far as the config can tell."""
    if config.family not in MULTI_TOKEN_HEADS:
        raise StartupError(
            f"--speculate mtp runs the multi-token heads of Qwen3.5, DeepSeek-V3 and GLM-4.7-Flash, and "
            f"{name} is a {config.options['model_type']} model. Try --speculate lookup."
        )
    if any(config.options.get(key) == 0 for key in _COUNTS):
        raise missing_head(name)


def missing_head(name: str) -> StartupError:
    return StartupError(
        f"{name} was saved without its multi-token head. "
        "Serve a copy that has one, or try --speculate lookup."
    )
