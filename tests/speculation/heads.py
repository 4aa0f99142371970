"""Random EAGLE-3 heads as each exporter writes them, and the head's arithmetic in plain torch."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, silu

from tests.tiny import VOCAB_SIZE

WIDTH, INNER, HEADS, KV_HEADS, DIM, THETA, EPS = 96, 64, 4, 2, 16, 500.0, 1e-5


class PlainHead:
    """`aux_layers` are inputs of layers. Without a `vocabulary`, it borrows the model's lm_head."""

    def __init__(
        self,
        model,
        *,
        aux_layers=None,
        vocabulary=None,
        own_embedding=False,
        head_norms=False,
        fc_bias=False,
        window=None,
        theta=THETA,
        turned=DIM,
        dtype=torch.float32,
        **norms,
    ):
        """`norms` are the config's: norm_before_residual, norm_before_fc, fc_norm and norm_output."""
        self.model, self.vocabulary, self.norms, self.dtype = model, vocabulary, norms, dtype
        self.window, self.theta, self.turned = window, theta, turned
        layers = model.config.num_hidden_layers
        self.explicit_layers, self.aux_layers = aux_layers, aux_layers or (2, layers // 2, layers - 3)
        shapes = {
            "fc": (WIDTH, len(self.aux_layers) * WIDTH),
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
        gains = {"input_norm": len(self.aux_layers) * WIDTH} if norms.get("norm_before_fc") else {}
        gains |= {f"fc_norm.{i}": WIDTH for i in range(len(self.aux_layers))} if norms.get("fc_norm") else {}
        gains |= {f"LAYER.self_attn.{x}_norm": DIM for x in "qk"} if head_norms else {}
        self.weights |= {name: 1 + 0.2 * torch.randn(size, generator=random) for name, size in gains.items()}
        self.weights = {name: weight.to(dtype).float() for name, weight in self.weights.items()}
        self.fc_bias = torch.randn(WIDTH, generator=random) if fc_bias else None

    def save(self, folder, layout="specforge", **overrides):
        prefix = "layers.0" if layout in ("speculators", "modelopt") else "midlayer"
        tensors = {
            f"{name.replace('LAYER', prefix)}.weight": w.to(self.dtype) for name, w in self.weights.items()
        }
        if self.fc_bias is not None:
            tensors["fc.bias"] = self.fc_bias
        if self.vocabulary:
            tensors["d2t"] = torch.tensor(self.vocabulary) - torch.arange(len(self.vocabulary))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(self.vocabulary))
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._config(layout) | overrides))
        if layout == "authors":
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return folder

    def _config(self, layout):
        layer = {
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": DIM,
            "max_position_embeddings": 32,  # as published ones are, far less than the model's
            "rms_norm_eps": EPS,
        }
        if self.window:
            layer |= {"sliding_window": self.window, "use_sliding_window": True}
            layer["layer_types"] = ["sliding_attention"]
        config = {"draft_vocab_size": self.vocabulary and len(self.vocabulary)} | self.norms
        if layout == "speculators":
            rope = {"rope_type": "default", "rope_theta": self.theta}
            if self.turned != DIM:
                rope |= {"mrope_section": [1, 1, 2], "partial_rotary_factor": self.turned / DIM}
            return {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer | {"rope_parameters": rope},
                "eagle_aux_hidden_state_layer_ids": self.explicit_layers,
                "norm_before_residual": False,
            } | config
        if layout == "authors":  # which names no RoPE, and means a base of 10,000
            return config | layer | {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float16"}
        config |= layer | {"architectures": ["LlamaForCausalLMEagle3"], "rope_theta": self.theta}
        outputs = {"eagle_aux_hidden_state_layer_ids": [aux_layer - 1 for aux_layer in self.aux_layers]}
        if layout == "modelopt":
            options = {"use_aux_hidden_state": True, "use_last_layernorm": True, "next_layer_regular": True}
            return config | {
                "draft_vocab_size": config["draft_vocab_size"] or VOCAB_SIZE,
                "rope_theta": None,
                "rope_scaling": {"rope_type": "default", "rope_theta": self.theta},
                "eagle_config": outputs | options | {"parallel_draft_step": None},
            }
        return config | ({"eagle_config": outputs} if self.explicit_layers else {})

    @torch.inference_mode()
    def features(self, tokens):
        states = list(self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states)
        if (
            len(states) - 1 in self.aux_layers
        ):  # transformers' last one is normalized; a head reads it before that
            with self.model.model.norm.register_forward_pre_hook(lambda _, x: states.insert(-1, x[0])):
                self.model(torch.tensor([tokens]))
        parts = [states[aux_layer][0] for aux_layer in self.aux_layers]
        if self.norms.get("fc_norm"):
            parts = [self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)]
        features = torch.cat(parts, dim=1)
        if self.norms.get("norm_before_fc"):
            features = self._norm(features, "input_norm")
        return linear(features, self.weights["fc"], self.fc_bias)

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
        if "LAYER.self_attn.q_norm" in self.weights:
            q, k = self._norm(q, "LAYER.self_attn.q_norm"), self._norm(k, "LAYER.self_attn.k_norm")
        return self._rotate(q), self._rotate(k), v

    def _rotate(self, x):
        speeds = self.theta ** -(torch.arange(0, self.turned, 2) / self.turned)
        turns = torch.polar(torch.ones(()), torch.outer(torch.arange(x.shape[1]), speeds))
        turned = torch.complex(*x[..., : self.turned].chunk(2, dim=2)) * turns
        return torch.cat([turned.real, turned.imag, x[..., self.turned :]], dim=2)

    @torch.inference_mode()
    def logits(self, tokens, draft_tokens):
        """After the model has read all but the last of `tokens`, and the head `draft_tokens`."""
        states, read = self.features(tokens[:-1]), tokens[1:]
        for draft_token in [*draft_tokens, None]:
            q, k, v = self.rows(states, read)
            k, v = (x[:, -(self.window or 0) :].repeat_interleave(HEADS // KV_HEADS, dim=0) for x in (k, v))
            attended = ((q[:, -1:] @ k.mT / DIM**0.5).softmax(dim=2) @ v).flatten()
            state = states[-1]
            if self.norms.get("norm_before_residual"):
                state = self._norm(state, "LAYER.hidden_norm")
            state = state + self._linear(attended, "self_attn.o_proj")
            x = self._norm(state, "LAYER.post_attention_layernorm")
            state = state + self._linear(
                silu(self._linear(x, "mlp.gate_proj")) * self._linear(x, "mlp.up_proj"), "mlp.down_proj"
            )
            handed_on = self._norm(state, "norm") if self.norms.get("norm_output") else state
            states, read = torch.cat([states, handed_on[None]]), [*read, draft_token]
        return self._norm(state, "norm") @ self.weights.get("lm_head", self.model.lm_head.weight).T

    def _linear(self, x, name):
        return x @ self.weights[f"LAYER.{name}"].T

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[name], EPS)
