"""Any other full-attention decoder: transformers' own layers, with our attention, cache and matmuls."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trunkline.errors import StartupError
from trunkline.kernels.formats import StoredPart
from trunkline.models.caches import KvCache, KvLayout
from trunkline.models.channel_scales import ChannelPowers, int8_cache
from trunkline.models.interface import Activations, Batch
from trunkline.models.layers.projection import Projection
from trunkline.models.loader import LayerLoader
from trunkline.models.state import SequenceState
from trunkline.models.weights import SafetensorsWeights
from trunkline.sources.config import ModelConfig, rope_type
from trunkline.sources.shapes import FULL, SLIDING, Heads

# What models pass to their attention that we apply, refuse by name, or may ignore.
_KNOWN = {"scaling", "sliding_window", "dropout", "position_ids", "cache_position", "use_cache"}
_DESCRIPTIONS = {"s_aux": "attention sinks", "softcap": "a soft cap on attention scores"}
_MEASURED_TOKENS = 128


class Generic:
    """A step's rows go through as one sequence. `_probe` checks that they meet only in attention."""

    state: SequenceState | None = None
    shares_kv = False
    capturable = False

    def __init__(self, load: LayerLoader) -> None:
        self.config, self._kernels = load.config, load.kernels
        _check_options(load.config)
        trial = load.kernels.pack([StoredPart.of(torch.zeros(2, 64))])
        # The back end chooses the activations' dtype, and its results show which.
        self._dtype = load.kernels.embed(trial, self._indices([0])).dtype
        try:
            self._model = _load(load)
            _adopt_weights(self._model, load, self._dtype)
            decoder = self._model.get_decoder()
            self._decode = decoder.forward
            self._long_rope = _adopt_long_rope(load.config, decoder)
            layers, heads, output = self._probe()
            powers = self._measure_channels() if load.int8_kv else []
            # From here on, the whole model is only its head, with whatever scaling that has.
            decoder.forward = lambda *_, inputs_embeds, **__: dataclasses.replace(
                output, last_hidden_state=inputs_embeds
            )
            self.logits(output.last_hidden_state[0])
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            _refuse(self.config, f"fails in transformers: {error}")
        self.config = dataclasses.replace(load.config, heads=heads)
        if load.int8_kv:
            self._caches = [int8_cache(load, heads, heads.dim, of_layer) for of_layer in powers]
        else:
            self._caches = [KvCache(heads, heads.dim, load.kernels.dtype) for _ in range(layers)]
        self._kv = KvLayout(self._caches)
        self.pool_shapes, self.attention_shapes = self._kv.pool_shapes, self._kv.attention_shapes

    def bind(self, pools: Sequence[Tensor]) -> None:
        self._kv.bind(pools)

    def forward(self, batch: Batch) -> Activations:
        caches, (plan,) = iter(self._caches), batch.attention
        if self._long_rope:
            self._long_rope.long_rows = batch.long_rope

        def attend(_: nn.Module, *qkv: Tensor, scaling: float | None = None, **__: Any) -> Tensor:
            cache = next(caches)
            keys, values, scales = cache.keys, cache.values, cache.channel_scales
            rows = torch.cat([part[0].transpose(0, 1) for part in qkv[:3]], dim=1).flatten(1).to(self._dtype)
            queries = self._kernels.rotate_and_store(
                rows.contiguous(), None, batch.write_slots, keys, values, None, scales
            )
            attended = self._kernels.attend(queries, keys, values, plan, scaling, None, scales)
            return attended.view(1, *queries.shape)

        output = self._run(batch.tokens, batch.positions, attend, output_hidden_states=bool(batch.aux_layers))
        hidden = output.last_hidden_state[0]
        aux_states = [output.hidden_states[index][0] for index in batch.aux_layers]
        hidden = hidden if batch.output_rows is None else hidden[batch.output_rows]
        features = torch.cat(aux_states, dim=1) if aux_states else None
        return Activations(hidden, features, self.logits(hidden) if batch.wants_logits else None)

    def embed(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._model.get_input_embeddings().weight[tokens]
        return rows

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], return_dict=True).logits[0]
        return logits.float().contiguous()

    def _run(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor], **options: bool) -> Any:
        return self._decode(**_inputs(tokens, positions), trunkline_attend=attend, **options)

    def _probe(self) -> tuple[int, Heads, Any]:
        """Runs a few rows with an attention that mixes nothing, in two orders, and refuses what it must.

        If a row's result depends on the order, something else mixes rows or ignores the positions given.
        Returns the number of attention calls, their heads, and a sample of the decoder's output.
        """
        attend, rows = _ProbingAttention(self.config), self._indices(range(3, 11))
        first = self._run(rows, rows, attend)
        layers, heads = attend.shape()
        second = self._run(rows.flip(0), rows.flip(0), attend)
        hidden, reordered = first.last_hidden_state[0].float(), second.last_hidden_state[0].flip(0)
        if (hidden - reordered).norm() > 1e-3 * hidden.norm():
            _refuse(self.config, "has recurrent layers, or positions that cannot be given")
        return layers, heads, first

    def _measure_channels(self) -> list[ChannelPowers]:
        """Each layer's, on fixed tokens, since nothing says which weights make the keys here.

        The positions span the context, so that even RoPE's slowest pairs turn as far as they ever will.
        """
        layers = []

        def attend(_: nn.Module, *qkv: Tensor, scaling: float | None = None, **__: Any) -> Tensor:
            q, k, v = qkv[:3]
            queries, keys, values = (part[0].cpu().double().square().mean(dim=1) for part in (q, k, v))
            layers.append(ChannelPowers(keys, values, queries))
            attention = nn.functional.scaled_dot_product_attention
            return (
                attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
                .transpose(1, 2)
                .contiguous()
            )

        def spread_over(count: int) -> Tensor:
            return self._indices([at * count // _MEASURED_TOKENS for at in range(_MEASURED_TOKENS)])

        self._run(spread_over(self.config.vocab_size), spread_over(self.config.max_positions), attend)
        return layers

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._kernels.device)


def check_layers(config: ModelConfig) -> None:
    """As much of the probe as needs no weights: it runs on tensors that have shapes and no values."""
    _check_options(config)
    model_class, settings = _model_class(config)
    attend, rows = _ProbingAttention(config), torch.arange(3, 11, device="meta")
    # A layer that needs values, such as a router, ends this run. The probe then checks the rest.
    with contextlib.suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        with torch.device("meta"):
            decoder = model_class(settings).eval().get_decoder()
        _adopt_long_rope(config, decoder)
        decoder(**_inputs(rows, rows), trunkline_attend=attend)
        attend.shape()


def _inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    rows = {"input_ids": tokens[None].long(), "position_ids": positions[None].long()}
    return rows | {"use_cache": False, "return_dict": True}


class _ProbingAttention:
    """Mixes no rows, and refuses a call that our attention could not serve."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._calls: list[Heads] = []

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> Tensor:
        _check_attention(self._config, layer, attention_mask, options)
        if q.shape[3] != v.shape[3] or q.shape[3] % 2:
            _refuse(self._config, f"has keys of {k.shape[3]} elements and values of {v.shape[3]}")
        self._calls.append(Heads(q.shape[1], k.shape[1], q.shape[3]))
        mixed = q + (k + v).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        return mixed.transpose(1, 2).contiguous()

    def shape(self) -> tuple[int, Heads]:
        """After one forward pass: the number of attention calls, and their heads."""
        if len(self._calls) < self._config.layers:
            _refuse(self._config, "has layers that do not use transformers' attention interface")
        if len(set(self._calls)) > 1:
            _refuse(self._config, "has layers with different heads")
        return len(self._calls), self._calls[0]


class _LongRope(nn.Module):
    """transformers chooses LongRoPE's factors by the last position of a call. This chooses for each row."""

    long_rows: Tensor | None = None

    def __init__(self, rotary: nn.Module, short_positions: int) -> None:
        super().__init__()
        self._rotary, self._short_positions = rotary, short_positions

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        short = self._rotary(x, position_ids.clamp(max=self._short_positions - 1))
        if self.long_rows is None:
            return tuple(short)
        # One more position, past the line, gets the long factors for all the others.
        long = self._rotary(x, nn.functional.pad(position_ids, (0, 1), value=self._short_positions))
        is_long = self.long_rows[None, :, None]
        return tuple(torch.where(is_long, far[:, :-1], near) for far, near in zip(long, short, strict=True))


def _adopt_long_rope(config: ModelConfig, decoder: Any) -> _LongRope | None:
    if config.long_rope_after is None:
        return None
    if not hasattr(decoder, "rotary_emb"):
        _refuse(config, "has longrope scaling in its layers, where it cannot be chosen for each sequence")
    decoder.rotary_emb = rotary = _LongRope(decoder.rotary_emb, config.long_rope_after)
    return rotary


def _refuse(config: ModelConfig, reason: str) -> NoReturn:
    kind = config.options["model_type"]
    raise StartupError(f"Trunkline cannot run model_type {kind!r}: it {reason}") from None


def _check_options(config: ModelConfig) -> None:
    if other := set(config.layer_types) - {FULL}:
        _refuse(config, "has a sliding window" if other == {SLIDING} else f"has {min(other)} layers")
    # These choose their angles by the longest position in a step, so a cached key could be wrong later.
    if rope_type(config.rope) == "dynamic":
        _refuse(config, "has dynamic RoPE scaling")
    for rope in config.rope.values():
        if isinstance(rope, dict) and rope_type(rope) in ("dynamic", "longrope"):
            _refuse(config, f"has {rope_type(rope)} RoPE scaling for one type of layer")


def _check_attention(config: ModelConfig, layer: nn.Module, mask: Any, options: dict[str, Any]) -> None:
    if options.pop("is_causal", None) is False or not getattr(layer, "is_causal", True):
        _refuse(config, "has attention that is not causal")
    if mask is not None:
        _refuse(config, "has a mask or bias of its own on attention scores, such as ALiBi")
    if (options.get("sliding_window") or config.max_positions) < config.max_positions:
        _refuse(config, "has a sliding window")
    for name, value in options.items():
        if value is not None and name not in _KNOWN and not name.startswith("output_"):
            _refuse(config, f"has {_DESCRIPTIONS.get(name, f'the attention option {name}')}")


def _attention(
    layer: Any, *arguments: Any, trunkline_attend: Callable[..., Tensor] | None = None, **options: Any
) -> tuple[Tensor, None]:
    if trunkline_attend is None:
        raise StartupError(
            f"Trunkline cannot run this model: its {type(layer).__name__} is passed no options"
        )
    return trunkline_attend(layer, *arguments, **options), None


transformers.AttentionInterface.register("trunkline", _attention)


def _model_class(config: ModelConfig) -> tuple[Any, Any]:
    """transformers' class, and its own config."""
    settings = transformers.CONFIG_MAPPING[config.options["model_type"]](**config.options)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    if not model_class._supports_attention_backend:
        _refuse(config, "does not use transformers' attention interface")
    settings._attn_implementation = "trunkline"
    return model_class, settings


def _load(load: LayerLoader) -> Any:
    """transformers is handed tensors, never the folder, so it can open no pickle and run no code."""
    model_class, config = _model_class(load.config)
    if not isinstance(load.weights, SafetensorsWeights):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return model_class(config).eval().requires_grad_(False)
    tensors = load.weights.everything()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype="auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if wrong := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
        _refuse(load.config, f"needs {min(wrong)}, which the weights lack or hold in another shape")
    return model.requires_grad_(False)


class _Packed(nn.Module):
    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self._project = projection

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def _adopt_weights(model: nn.Module, load: LayerLoader, dtype: torch.dtype) -> None:
    kernels = load.kernels
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        module: Any = model.get_submodule(name)
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        is_router = name.endswith((".gate", ".router"))
        part = load.prepare(name, StoredPart.of(weight.data), exact=is_router)
        bias = None if module.bias is None else module.bias.to(kernels.device, torch.float32, copy=True)
        model.set_submodule(name, _Packed(Projection(kernels, [part], bias=bias)))
    for parameter in model.to(kernels.device).parameters():  # not buffers: RoPE's angles must stay float32
        parameter.data = parameter.data.to(dtype)
