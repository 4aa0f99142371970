"""Random EAGLE-3 heads in both published layouts, and the head's arithmetic in plain torch."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm, silu

from tests.tiny import VOCAB_SIZE

WIDTH, INNER, HEADS, KV_HEADS, DIM, THETA, EPS = 96, 64, 4, 2, 16, 500.0, 1e-5


class PlainHead:
    """`taps` are inputs of layers. Without a `vocabulary`, it borrows the model's lm_head."""

    def __init__(self, model, *, taps=None, vocabulary=None, norm_before_residual=False, own_embedding=False):
        self.model, self.vocabulary, self.norm_before_residual = model, vocabulary, norm_before_residual
        layers = model.config.num_hidden_layers
        self.explicit_taps, self.taps = taps, taps or (2, layers // 2, layers - 3)
        shapes = {
            "fc": (WIDTH, 3 * WIDTH),
            "LAYER.self_attn.q_proj": (HEADS * DIM, 2 * WIDTH),
            "LAYER.self_attn.k_proj": (KV_HEADS * DIM, 2 * WIDTH),
            "LAYER.self_attn.v_proj": (KV_HEADS * DIM, 2 * WIDTH),
            "LAYER.self_attn.o_proj": (WIDTH, HEADS * DIM),
            "LAYER.mlp.gate_proj": (INNER, WIDTH),
            "LAYER.mlp.up_proj": (INNER, WIDTH),
            "LAYER.mlp.down_proj": (WIDTH, INNER),
        }
        shapes |= {"lm_head": (len(vocabulary), WIDTH)} if vocabulary else {}
        shapes |= {"embed_tokens": (VOCAB_SIZE, WIDTH)} if own_embedding else {}
        random = torch.Generator().manual_seed(1)
        self.weights = {name: torch.randn(shape, generator=random) * 0.12 for name, shape in shapes.items()}
        self.weights["fc"] *= 0.1
        for name in ("LAYER.input_layernorm", "LAYER.hidden_norm", "LAYER.post_attention_layernorm", "norm"):
            self.weights[name] = 1 + 0.2 * torch.randn(WIDTH, generator=random)

    def save(self, folder, layout="specforge", **overrides):
        layer = {
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": DIM,
            "rope_theta": THETA,
            "rms_norm_eps": EPS,
        }
        config = {
            "draft_vocab_size": self.vocabulary and len(self.vocabulary),
            "norm_before_residual": self.norm_before_residual,
        }
        if layout == "specforge":
            config |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
            if self.explicit_taps:
                config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]}
        else:
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            config["eagle_aux_hidden_state_layer_ids"] = self.explicit_taps
        prefix = "midlayer" if layout == "specforge" else "layers.0"
        tensors = {name.replace("LAYER", prefix) + ".weight": weight for name, weight in self.weights.items()}
        if self.vocabulary:
            tensors["d2t"] = torch.tensor(self.vocabulary) - torch.arange(len(self.vocabulary))
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | overrides))
        save_file(tensors, folder / "model.safetensors")
        return folder

    @torch.inference_mode()
    def features(self, tokens):
        states = self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[tap][0] for tap in self.taps], dim=1) @ self.weights["fc"].T

    @torch.inference_mode()
    def rows(self, states, tokens):
        """Queries, keys and values, each [heads, len(tokens), DIM], for each token after its state."""
        table = self.weights.get("embed_tokens", self.model.get_input_embeddings().weight)
        both = torch.cat(
            [self._norm(table[tokens], "LAYER.input_layernorm"), self._norm(states, "LAYER.hidden_norm")], 1
        )
        q, k, v = (
            self._linear(both, f"self_attn.{x}_proj").unflatten(1, (-1, DIM)).transpose(0, 1) for x in "qkv"
        )
        angles = torch.outer(torch.arange(len(tokens)), THETA ** -(torch.arange(0, DIM, 2) / DIM))
        q, k = (torch.complex(*x.chunk(2, dim=2)) * torch.polar(torch.ones(()), angles) for x in (q, k))
        return torch.cat([q.real, q.imag], dim=2), torch.cat([k.real, k.imag], dim=2), v

    @torch.inference_mode()
    def logits(self, tokens, guesses):
        """After the model has read all but the last of `tokens`, and the head has gone on with `guesses`."""
        states, read = self.features(tokens[:-1]), tokens[1:]
        for guess in [*guesses, None]:
            q, k, v = self.rows(states, read)
            k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=0) for x in (k, v))
            attended = ((q[:, -1:] @ k.mT / DIM**0.5).softmax(dim=2) @ v).flatten()
            state = self._norm(states[-1], "LAYER.hidden_norm") if self.norm_before_residual else states[-1]
            state = state + self._linear(attended, "self_attn.o_proj")
            x = self._norm(state, "LAYER.post_attention_layernorm")
            state = state + self._linear(
                silu(self._linear(x, "mlp.gate_proj")) * self._linear(x, "mlp.up_proj"), "mlp.down_proj"
            )
            states, read = torch.cat([states, state[None]]), [*read, guess]
        return self._norm(state, "norm") @ self.weights.get("lm_head", self.model.lm_head.weight).T

    def _linear(self, x, name):
        return x @ self.weights[f"LAYER.{name}"].T

    def _norm(self, x, name):
        return rms_norm(x, (WIDTH,), self.weights[name], EPS)
