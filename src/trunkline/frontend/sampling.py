"""How tokens are sampled: as a request asks, and otherwise as the model's generation_config.json says."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trunkline.errors import RequestError, StartupError
from trunkline.frontend.fields import INT32_MAX, TOKEN_IDS, list_of
from trunkline.frontend.request import BANNED, OPTION_FIELDS, Options
from trunkline.records import Sampling
from trunkline.sources.source import ModelSource

logger = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow
_RANDOM_SEED = -1
_ALL_TOKENS = -1

# The fields of `Sampling` for which a model may have its own defaults.
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_MODEL_MAY_SET = ("temperature", "top_k", "top_p", "min_p", *_PENALTIES)
_FIELD_BY_SETTING = {
    **{name: name for name in _MODEL_MAY_SET},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
_WORDS = list_of(TOKEN_IDS, 0, 2**19)
# Settings that are not applied, each with the value at which it does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["mirostat", "xtc_probability"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config", "dola_layers"]),
}


def read_sampling_defaults(source: ModelSource) -> dict[str, Any]:
    """The model's values for the fields of `Options` that a request leaves out, and its `banned_tokens`."""
    config, path = source.generation_config()
    try:
        defaults = {
            field: OPTION_FIELDS[field].check(config[setting], setting)
            for setting, field in _FIELD_BY_SETTING.items()
            if config.get(setting) is not None
        }
        suppressed = TOKEN_IDS.check(config.get("suppress_tokens") or [], "suppress_tokens")
        bad_words = _WORDS.check(config.get("bad_words_ids") or [], "bad_words_ids")
    except RequestError as error:
        raise StartupError(f"{path}: {error}") from None
    # Only if the file says so: transformers is greedy by default, but clients of an API expect samples.
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    defaults["banned_tokens"] = [*suppressed, *(word[0] for word in bad_words if len(word) == 1)]
    unused = [name for name, neutral in _UNSUPPORTED.items() if (config.get(name) or neutral) != neutral]
    if any(len(word) > 1 for word in bad_words):
        unused.append("bad_words_ids of several tokens")
    if unused:
        logger.warning("%s sets %s, which Trunkline does not apply", path, ", ".join(unused))
    return defaults


def with_model_stops(options: Options, defaults: Mapping[str, Any]) -> Options:
    """The model's stop strings end a reply as its end tokens do."""
    if options.ignore_eos or not defaults.get("stop"):
        return options
    return replace(options, stop=[*options.stop, *defaults["stop"]])


def choose_sampling(
    options: Options, defaults: Mapping[str, Any], *, room: int, vocab_size: int, eos_tokens: frozenset[int]
) -> Sampling:
    """`room` is the number of tokens that the prompt leaves in the context."""
    values = {**defaults, **{name: value for name, value in vars(options).items() if value is not None}}
    chosen = Sampling(room, **{name: values[name] for name in _MODEL_MAY_SET if name in values})
    default_length = max(defaults.get("max_tokens", room), options.min_tokens)
    max_tokens = default_length if options.max_tokens is None else options.max_tokens
    greedy = chosen.temperature < _GREEDY_BELOW or chosen.top_p == 0
    bans = {token: BANNED for token in defaults.get("banned_tokens", ()) if 0 <= token < vocab_size}
    return replace(
        chosen,
        max_tokens=min(max_tokens, room),
        min_tokens=options.min_tokens,
        penalty_window=INT32_MAX if options.repeat_last_n == _ALL_TOKENS else options.repeat_last_n,
        temperature=0.0 if greedy else chosen.temperature,
        top_k=chosen.top_k if 0 < chosen.top_k < vocab_size else 0,
        top_p=chosen.top_p or 1.0,
        seed=None if options.seed is None or options.seed == _RANDOM_SEED else options.seed % 2**64,
        logit_bias={**bans, **options.logit_bias} if bans else options.logit_bias,
        stop_tokens=frozenset(options.stop_token_ids).union(() if options.ignore_eos else eos_tokens),
        logprobs=options.logprobs and min(options.logprobs, vocab_size),
        prompt_logprobs=options.prompt_logprobs and min(options.prompt_logprobs, vocab_size),
    )
