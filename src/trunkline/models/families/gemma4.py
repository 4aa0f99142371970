"""Gemma 4: sliding windows, and full attention with wider heads.

The small models add embeddings for each layer and share KV among their later layers. The large ones use keys
as values, and may have experts beside each MLP.
"""

import torch
from torch import Tensor

from trunkline.kernels.interface import GELU
from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention, SharedKvAttention, head_norms
from trunkline.models.layers.block import Block
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.layer_embeddings import LayerEmbeddingMlp, LayerEmbeddings
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import FULL, SLIDING


def gemma4(load: LayerLoader) -> Decoder:
    config, options = load.config, load.config.options
    embedding_dim = options.get("hidden_size_per_layer_input")
    embeddings = LayerEmbeddings(load, embedding_dim) if embedding_dim else None
    latest: dict[str, Attention] = {}  # of each declared type
    layers = []
    for index, ((name, _), declared) in enumerate(
        zip(named_layers(load), options["layer_types"], strict=True)
    ):
        shares_kv = index >= config.layers - options["num_kv_shared_layers"]
        if shares_kv:
            attention: Mixer = SharedKvAttention(load, f"{name}.self_attn", latest[declared])
        else:
            attention = latest[declared] = _attention(load, f"{name}.self_attn", index, latest.get(declared))
        inner = config.intermediate_size * (2 if shares_kv and options["use_double_wide_mlp"] else 1)
        layer = [
            Block(
                RmsNorm(load, f"{name}.input_layernorm"),
                attention,
                RmsNorm(load, f"{name}.post_attention_layernorm"),
            ),
            _feed_forward(load, name, Mlp(load, f"{name}.mlp", inner=inner, activation=GELU)),
        ]
        if embeddings:
            mlp = LayerEmbeddingMlp(load, name, embeddings, index)
            layer.append(Block(None, mlp, RmsNorm(load, f"{name}.post_per_layer_input_norm")))
        layer[-1] = layer[-1]._replace(stream_scale=load.vector(f"{name}.layer_scalar", 1).item())
        layers.append(layer)
    return Decoder(
        load,
        layers,
        RmsNorm(load, "model.norm"),
        input_scale=config.hidden_size**0.5,
        layer_embeddings=embeddings,
        logit_cap=options["logit_cap"],
    )


def _attention(load: LayerLoader, name: str, index: int, earlier: Attention | None) -> Attention:
    """It takes the angles of an `earlier` layer of its type, so that a step computes them once."""
    config, declared, heads = (
        load.config,
        load.config.options["layer_types"][index],
        load.config.heads_of(index),
    )
    is_alike = earlier is not None and earlier.cache.heads.dim == heads.dim
    norms = head_norms(load, f"{name}.q_norm", f"{name}.k_norm", dim=heads.dim)
    return Attention(
        load,
        name,
        earlier.rope if earlier and is_alike else Rope(config.rope[declared], heads.dim, load.kernels),
        sliding=config.layer_types[index] == SLIDING,
        heads=heads,
        norms=norms._replace(value=torch.ones_like(norms.key)),
        scale=1,
        keys_as_values=declared == FULL and config.options["attention_k_eq_v"],
    )


def _feed_forward(load: LayerLoader, name: str, mlp: Mlp) -> Block:
    before, after = (RmsNorm(load, f"{name}.{side}_feedforward_layernorm") for side in ("pre", "post"))
    if not load.config.experts:
        return Block(before, mlp, after)
    experts = MixtureOfExperts(
        load, name, router="router.proj", scales="router.per_expert_scale", activation=GELU
    )
    before_router = RmsNorm(load, f"{name}.router", weight="scale", gain=load.config.hidden_size**-0.5)
    before_experts = RmsNorm(load, f"{name}.pre_feedforward_layernorm_2")
    after_mlp, after_experts = (RmsNorm(load, f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
    add = load.kernels.add

    def both(stream: Tensor) -> Tensor:
        total = after_mlp(mlp(before(stream)))
        add(total, after_experts(experts(before_experts(stream), before_router(stream))))
        return total

    return Block(None, both, after)
