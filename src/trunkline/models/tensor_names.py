"""Gives a checkpoint's tensors the names that the wiring asks for, however they were saved."""

import re
from functools import cache

from torch import Tensor

from trunkline.kernels.formats import StoredPart
from trunkline.models.fused_experts import FusedExperts
from trunkline.models.multi_token import head_name
from trunkline.models.weights import StoredWeights
from trunkline.sources.config import ModelConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_EXPERT_BIASES = re.compile(r"(.+\.experts)\.(gate|up|down)_proj\.bias")
_GATE_OR_UP = re.compile(r"(.+)\.(gate|up)_proj\.weight")
# Parts of published names, and what takes their place, in order. HEAD is the multi-token head's name.
_RENAMES = {
    "backbone.": "model.",
    "model.embeddings.": "model.embed_tokens.",
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "router.layer.": "router.",
    "shared_mlp.input_linear.": "shared_mlp.gate_up_proj.",
    "shared_mlp.output_linear.": "shared_mlp.down_proj.",
    "model.mtp.": "mtp.",
    "mtp.layers.0.": "HEAD.",
    "mtp.fc.": "HEAD.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "HEAD.enorm.",
    "mtp.pre_fc_norm_hidden.": "HEAD.hnorm.",
    "mtp.norm.": "HEAD.shared_head.norm.",
}


class StandardNames(StoredWeights):
    def __init__(self, weights: StoredWeights, config: ModelConfig) -> None:
        self.folder, self._weights = weights.folder, weights
        self._fused_experts = cache(lambda name: FusedExperts(self, name, config))
        renames = {published: ours.replace("HEAD", head_name(config)) for published, ours in _RENAMES.items()}
        renamed = {_renamed(name, renames): name for name in weights.names}
        # A decoder that was saved without its head lacks the prefix.
        self._stored_names = {f"model.{name}": stored for name, stored in renamed.items()} | renamed
        self.names = self._stored_names.keys()
        # safetensors keeps one of two tied tensors, and not always the embedding.
        if config.tied_embeddings and _EMBEDDING not in self and _HEAD in self:
            self._stored_names[_EMBEDDING] = self._stored_names.pop(_HEAD)

    def _read(self, name: str) -> Tensor:
        return self._weights.stored(self._stored_names[name])

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self and (found := _EXPERT_BIASES.fullmatch(name)):
            return self._fused_experts(found[1]).biases(found[2])
        if (found := _GATE_OR_UP.fullmatch(name)) and (fused := f"{found[1]}.gate_up_proj.weight") in self:
            return super().get(fused, 2 * shape[0], shape[1]).chunk(2)[found[2] == "up"]
        return super().get(name, *shape)

    def part(self, name: str, outputs: int, inputs: int) -> StoredPart:
        found = None if name in self else _EXPERT.fullmatch(name)
        if found and (experts := self._fused_experts(found[1])).exist:
            return experts.part(int(found[2]), found[3])
        return super().part(name, outputs, inputs)


def _renamed(name: str, renames: dict[str, str]) -> str:
    for published, ours in renames.items():
        name = name.replace(published, ours)
    return name
