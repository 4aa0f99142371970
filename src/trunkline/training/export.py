"""Writes a head in SpecForge's layout, with its fixed coordinates folded into the weights."""

from typing import Any

import torch
from torch import Tensor

from trunkline.sources.config import ModelConfig
from trunkline.training.basis import NORM_EPS
from trunkline.training.folder import FORMAT
from trunkline.training.head import ROPE_THETA
from trunkline.training.trainer import Trainer

_NORMS = ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm")


def head_config(trainer: Trainer, model: ModelConfig, aux_layers: tuple[int, ...]) -> dict[str, Any]:
    hidden, inner, heads = trainer.shape
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "trunkline_format": FORMAT,
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "hidden_act": "silu",
        "num_attention_heads": heads.query,
        "num_key_value_heads": heads.key_value,
        "head_dim": heads.dim,
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": model.max_positions,
        "vocab_size": model.vocab_size,
        "draft_vocab_size": len(trainer.vocabulary),
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        # This layout names the layers whose outputs are read.
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [aux_layer - 1 for aux_layer in aux_layers]},
    }


@torch.no_grad()
def head_tensors(trainer: Trainer, model: ModelConfig) -> dict[str, Tensor]:
    weights, basis = trainer.weights, trainer.basis

    def from_raw_embeddings(weight: Tensor) -> Tensor:
        of_token, of_state = weight.chunk(2, dim=1)
        return torch.cat([of_token @ basis.embeddings, of_state], dim=1)

    matrices = {
        "fc": weights["fc"] @ basis.features,
        "midlayer.self_attn.q_proj": from_raw_embeddings(weights["query"]),
        "midlayer.self_attn.k_proj": from_raw_embeddings(weights["key"]),
        "midlayer.self_attn.v_proj": from_raw_embeddings(weights["value"]),
        "midlayer.self_attn.o_proj": weights["attended"],
        "midlayer.mlp.gate_proj": weights["gate"],
        "midlayer.mlp.up_proj": weights["up"],
        "midlayer.mlp.down_proj": weights["down"],
        "lm_head": trainer.logits.weight @ weights["output"],
        **{name: torch.ones(model.hidden_size) for name in _NORMS},
    }
    vocabulary = trainer.vocabulary.cpu()
    return {f"{name}.weight": matrix.bfloat16() for name, matrix in matrices.items()} | {
        "d2t": vocabulary - torch.arange(len(vocabulary)),
        "t2d": torch.isin(torch.arange(model.vocab_size), vocabulary),
    }
