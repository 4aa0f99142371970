"""Gives a checkpoint's tensors the names that the wiring asks for, however they were saved."""

import re

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.weights import StoredWeights, Weights
from trunkline.sources.config import ModelConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class StandardNames(Weights):
    def __init__(self, weights: StoredWeights, config: ModelConfig) -> None:
        self._weights, self._config = weights, config
        # A decoder that was saved without its head lacks the prefix.
        self._names = {f"model.{name}": name for name in weights.names}
        self._names |= {name: name for name in weights.names}
        # safetensors keeps one of two tied tensors, and not always the embedding.
        if config.tied_embeddings and _EMBEDDING not in self and _HEAD in self:
            self._names[_EMBEDDING] = self._names.pop(_HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self and (expert := _EXPERT.fullmatch(name)):
            experts, index, part = expert.groups()
            if f"{experts}.gate_up_proj" in self:
                return self._fused_experts(experts)[part][int(index)]
        return self._weights.get(self._names.get(name, name), *shape)

    def _fused_experts(self, name: str) -> dict[str, Tensor]:
        """Each part as [experts, outputs, inputs]. Some checkpoints hold inputs before outputs."""
        options, hidden = self._config.options, self._config.hidden_size
        count, inner = options["num_experts"], options["moe_intermediate_size"]
        names = [self._names.get(each, each) for each in (f"{name}.gate_up_proj", f"{name}.down_proj")]
        found = [tuple(self._weights.stored(each).shape) for each in names]
        usual = [(count, 2 * inner, hidden), (count, hidden, inner)]
        # One of the two may be square, but never both, so together they tell the layout.
        if found not in (usual, [(count, hidden, 2 * inner), (count, inner, hidden)]):
            raise StartupError(f"{' and '.join(names)} have shapes {found}, but config.json implies {usual}")
        gate_up, down = (self._weights.get(each, *shape) for each, shape in zip(names, found, strict=True))
        if found != usual:
            gate_up, down = gate_up.mT, down.mT
        return {"gate": gate_up[:, :inner], "up": gate_up[:, inner:], "down": down}
