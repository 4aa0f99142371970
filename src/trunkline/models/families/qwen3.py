"""Qwen3, which normalizes query and key heads, and Qwen3-MoE, which also routes among experts."""

from trunkline.models.decoder import Decoder, DecoderLayer, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.feed_forward import GatedMlp, MixtureOfExperts, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import SLIDING


def qwen3(load: LayerLoader) -> Decoder:
    rope = Rope(load.config.rope, load.config.heads.dim, load.kernels)
    layers = []
    for index, (name, kind) in enumerate(named_layers(load)):
        norms = head_norms(load, f"{name}.self_attn.q_norm", f"{name}.self_attn.k_norm")
        layer = DecoderLayer(
            RmsNorm(load, f"{name}.input_layernorm"),
            Attention(load, f"{name}.self_attn", rope, sliding=kind == SLIDING, norms=norms),
            RmsNorm(load, f"{name}.post_attention_layernorm"),
            _mlp(load, f"{name}.mlp", index),
        )
        layers.append(layer)
    return Decoder(load, layers, RmsNorm(load, "model.norm"))


def _mlp(load: LayerLoader, name: str, index: int) -> GatedMlp | MixtureOfExperts:
    options = load.config.options
    count = load.config.family == "qwen3_moe" and options["num_experts"]
    if not count or index in options["mlp_only_layers"] or (index + 1) % options["decoder_sparse_step"]:
        return GatedMlp(load, name)
    inner, top_k = options["moe_intermediate_size"], options["num_experts_per_tok"]
    return MixtureOfExperts(
        load, name, count=count, inner=inner, top_k=top_k, rescale=options["norm_topk_prob"]
    )
