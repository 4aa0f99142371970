"""Tiny checkpoints with a multi-token head, and that head's arithmetic from its published description.

The head's decoder layer is transformers' own: a model is made with one more, which becomes the head.
"""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from tests.gguf_files import TinyGguf
from tests.speculation.conftest import FEW_TOKENS
from tests.tiny import Oracle, save_tiny

LAYERS = 3
_QWEN = {"layer_types": ["linear_attention", "full_attention"] * 2}
FAMILIES_WITH_HEADS = {"qwen3_5": _QWEN, "qwen3_5_moe": _QWEN, "deepseek_v3": {}, "glm4_moe_lite": {}}
_LAST = f"model.layers.{LAYERS}."
_QWEN_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


class PlainOwnHead:
    """Takes the last layer out of `oracle`'s model."""

    def __init__(self, oracle):
        self.oracle, model = oracle, oracle.model
        self.is_qwen, width = model.config.model_type.startswith("qwen"), model.config.hidden_size
        torch.manual_seed(0)
        self.weights = {name: 1 + 0.3 * torch.randn(width) for name in ("enorm", "hnorm", "shared_head.norm")}
        self.weights["eh_proj"] = 0.1 * torch.randn(width, 2 * width)
        self._layer = _keep_layers(copy.deepcopy(model.model), slice(LAYERS, None))
        self._layer.norm.weight.data = self.weights["shared_head.norm"] - int(self.is_qwen)
        _keep_layers(model.model, slice(LAYERS))

    @torch.inference_mode()
    def logits(self, tokens, draft_tokens):
        """After the model has read all but the last of `tokens`, and the head `draft_tokens`."""
        model, read = self.oracle.model, tokens[1:]
        states = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for draft_token in [*draft_tokens, None]:
            embedded = model.get_input_embeddings().weight[read]
            both = torch.cat([self._norm(embedded, "enorm"), self._norm(states, "hnorm")], dim=1)
            fused = both @ self.weights["eh_proj"].T
            state = self._layer(inputs_embeds=fused[None], use_cache=False).last_hidden_state[0, -1:]
            states, read = torch.cat([states, state]), [*read, draft_token]
        return model.lm_head(state[0])

    def _norm(self, x, name):
        return rms_norm(x, x.shape[1:], self.weights[name], self.oracle.model.config.rms_norm_eps)


def _keep_layers(decoder, kept):
    decoder.layers = decoder.layers[kept]
    if getattr(decoder.config, "layer_types", None):
        decoder.config.layer_types = decoder.config.layer_types[kept]
    decoder.config.num_hidden_layers = len(decoder.layers)
    return decoder


def save_with_head(family, folder, seed=0, favoured=FEW_TOKENS):
    """Under the published names. The model and its head both favour a few tokens, and so often agree."""
    save_tiny(family, folder, seed=seed, num_hidden_layers=LAYERS + 1, **FAMILIES_WITH_HEADS[family])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"][favoured] *= 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    head = PlainOwnHead(Oracle(folder))
    for name, weight in head.weights.items():
        if head.is_qwen:  # whose norms are stored less one
            tensors[f"mtp.{_QWEN_NAMES[name]}.weight"] = weight - int(weight.ndim == 1)
        else:
            tensors[f"{_LAST}{name}.weight"] = weight
    if head.is_qwen:
        tensors = {
            name.replace("language_model.", "").replace(_LAST, "mtp.layers.0."): tensors[name]
            for name in tensors
        }
    config = json.loads((folder / "config.json").read_text())
    config |= {name: config[name][:LAYERS] for name in ("layer_types", "mlp_layer_types") if config.get(name)}
    config |= {
        "num_hidden_layers": LAYERS,
        "mtp_num_hidden_layers" if head.is_qwen else "num_nextn_predict_layers": 1,
    }
    (folder / "model.safetensors").unlink()  # the oracle may have it mapped
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return head


def save_gguf_with_head(family, path):
    file = TinyGguf(family, ("Q8_0", "Q5_1"), num_hidden_layers=LAYERS + 1, **FAMILIES_WITH_HEADS[family])
    head = PlainOwnHead(file.oracle)
    for name, weight in head.weights.items():
        file.add(f"blk.{LAYERS}.nextn.{name.replace('.', '_')}.weight", weight)
    file.save(path, {f"{file.architecture}.nextn_predict_layers": 1})
    return head
