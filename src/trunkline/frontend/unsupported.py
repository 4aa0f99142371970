"""The fields that would change an answer, in any protocol or server that our clients may be written for.

A route obeys such a field or refuses it by name, unless it has a value that does nothing. A field that is
in no table here is ignored: it labels, bills or routes a request, tunes its speed, or only adjusts a feature
that another field turns on (`mirostat_tau`, `dry_base`).
"""

from collections.abc import Collection, Mapping
from typing import Any

from trunkline.frontend.chat.reasoning import BUDGET_FIELDS
from trunkline.frontend.fields import FieldType, record, refuse_unsupported, unsupported


def _each(names: str, *harmless: Any) -> dict[str, FieldType]:
    return dict.fromkeys(names.split(), unsupported(*harmless))


def _is_not_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value <= 0


def _scales_nothing(adapters: Any) -> bool:
    return isinstance(adapters, list) and all(
        isinstance(adapter, dict) and adapter.get("scale") == 0 for adapter in adapters
    )


def _asks_no_scores(include: Any) -> bool:
    return isinstance(include, list) and all(each != "message.output_text.logprobs" for each in include)


_EMPTY: tuple[Any, ...] = ("", [], {})
_NEUTRAL_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_LLAMA_CPP_SAMPLERS = (  # its default order, as documented and as reported
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)
_SAMPLERS_WE_LACK = {
    **_each("mirostat top_a dynatemp_range dry_multiplier xtc_probability no_repeat_ngram_size", 0),
    **_each("typical_p typ_p tfs_z repeat_penalty length_penalty", 1),
}
# Ollama's. Its other options are about memory and threads.
_OPTIONS = record(
    {
        **_SAMPLERS_WE_LACK,
        **_each("temperature top_k top_p min_p"),
        **_each("presence_penalty frequency_penalty", 0),
        **_each("seed num_predict", -1),
        **_each("stop", []),
    }
)

# What the model reads, or which weights read it.
PROMPT_FIELDS = {
    # The protocols' own, which not every route has.
    **_each("prompt messages input text input_ids system instructions tools functions", *_EMPTY),
    **_each("previous_response_id conversation container compaction context_management", *_EMPTY),
    **_each("add_special_tokens", False),
    # llama.cpp
    **_each("multimodal_data generation_prompt", *_EMPTY),
    "lora": unsupported([], or_if=_scales_nothing),
    # vLLM
    **_each("documents chat_template prompt_embeds previous_input_messages", *_EMPTY),
    **_each("truncate_prompt_tokens"),
    # SGLang
    **_each("lora_path lora_id extra_key session_params task decision_layout", *_EMPTY),
    **_each("image_data audio_data video_data input_embeds positional_embed_overrides", *_EMPTY),
    **_each("multi_item_delimiter_indices token_indices_to_pool", []),
    **_each("bidir_prefix_len", 0),
    # Ollama
    **_each("template context images suffix", *_EMPTY),
    **_each("raw", False),
}
# How the reply is sampled, where it ends, and what comes with it.
_REPLY_FIELDS = {
    **_SAMPLERS_WE_LACK,
    # The protocols' own
    **_each("n best_of", 1),
    **_each("logprobs top_logprobs echo background return_token_ids", 0),
    **_each("tool_choice function_call", "none", "auto"),
    **_each("response_format", {"type": "text"}),
    **_each("output_config output_format stop_sequences sampling_params mcp_servers", *_EMPTY),
    **_each("prompt_cache_options", {}),
    **_each("prompt_cache_retention", "in_memory", "in-memory"),
    **_each("modalities", ["text"], []),
    **_each("verbosity", "medium"),
    **dict.fromkeys(BUDGET_FIELDS, unsupported(-1)),
    **_each("audio web_search_options moderation"),
    "include": unsupported([], or_if=_asks_no_scores),
    # llama.cpp
    **_each("grammar json_schema response_fields", *_EMPTY),
    **_each("n_probs n_indent return_tokens post_sampling_probs", 0),
    **_each("n_cmpl parse_tool_calls", 1),
    **_each("min_keep", 0, 1),
    **_each("samplers", [], *_LLAMA_CPP_SAMPLERS),
    **_each("adaptive_target", -1),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], unsupported(-1, 0, or_if=_is_not_positive)),
    # vLLM
    **_each("structured_outputs guided_json guided_regex guided_choice guided_grammar", *_EMPTY),
    **_each("bad_words allowed_token_ids logprob_token_ids logits_processors", []),
    **_each("vllm_xargs repetition_detection", {}),
    **_each("min_tokens use_beam_search watermarking enable_response_messages", 0),
    **_each("return_tokens_as_token_ids return_token_offsets return_prompt_text return_token_strs", False),
    **_each("include_reasoning", True),
    **_each("prompt_logprobs"),
    # SGLang
    **_each("regex ebnf structural_tag stop_regex custom_logit_processor custom_params", *_EMPTY),
    **_each("min_new_tokens no_stop_trim require_reasoning watermark", 0),
    **_each("return_logprob return_hidden_states return_routed_experts return_indexer_topk", False),
    **_each("return_prompt_token_ids return_sampling_mask return_meta_info return_entropy", False),
    **_each("stream_reasoning", True),
    **_each("beam_width", 1),
    **_each("sampling_seed"),
    # Ollama
    **_each("format", ""),
    "options": _OPTIONS,
}


def request_body(fields: Mapping[str, FieldType], required: Collection[str] = ()) -> FieldType:
    """A record of a route's own `fields`, which refuses the others above."""
    others = {name: kind for name, kind in (PROMPT_FIELDS | _REPLY_FIELDS).items() if name not in fields}
    body = record({**fields, **others}, required)

    def check(value: Any, name: str) -> dict[str, Any]:
        checked = {key: each for key, each in body.check(value, name).items() if key in fields}
        penalized = any(checked.get(key, neutral) != neutral for key, neutral in _NEUTRAL_PENALTIES.items())
        if penalized and value.get("repeat_last_n") not in (None, -1):  # our penalties have no window
            refuse_unsupported("repeat_last_n")
        return checked

    return FieldType(check, body.schema)
