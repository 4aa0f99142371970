"""The fields, of any protocol or other server, that would change an answer if we ignored them.

A route either implements such a field or refuses it by name, unless its value does nothing. Fields that are
not listed here are ignored: they label, bill or route a request, tune its speed, or only adjust a feature
that another field turns on (`mirostat_tau`, `dry_base`).
"""

from collections.abc import Collection, Mapping
from typing import Any

from trunkline.frontend import fields as ft
from trunkline.frontend.chat.reasoning import BUDGET_FIELDS
from trunkline.frontend.request import OPTION_FIELDS, with_our_names


def _refuse(names: str, *harmless: Any) -> dict[str, ft.FieldType]:
    """Fields with these space-separated `names`, which may only have the `harmless` values."""
    return dict.fromkeys(names.split(), ft.unsupported(*harmless))


def _is_not_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value <= 0


def _scales_nothing(adapters: Any) -> bool:
    return isinstance(adapters, list) and all(
        isinstance(adapter, dict) and adapter.get("scale") == 0 for adapter in adapters
    )


def _asks_no_logprobs(include: Any) -> bool:
    return isinstance(include, list) and all(each != "message.output_text.logprobs" for each in include)


_EMPTY: tuple[Any, ...] = ("", [], {})
_LLAMA_CPP_SAMPLERS = (  # its default order, as documented and as reported
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)
_SAMPLERS_WE_LACK = {
    **_refuse("mirostat top_a dynatemp_range dry_multiplier xtc_probability no_repeat_ngram_size", 0),
    **_refuse("typical_p typ_p tfs_z length_penalty", 1),
}
# Ollama's other options are about memory and threads, and are ignored.
_OLLAMA_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "num_predict", "stop"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
)
_OLLAMA_OPTIONS = ft.record({**_SAMPLERS_WE_LACK, **{name: OPTION_FIELDS[name] for name in _OLLAMA_NAMES}})

# Fields that change what the model reads, or which weights read it.
PROMPT_FIELDS = {
    # The protocols' own fields, which not every route implements.
    **_refuse("prompt messages input text input_ids system instructions tools functions", *_EMPTY),
    **_refuse("previous_response_id conversation container compaction context_management", *_EMPTY),
    **_refuse("add_special_tokens", False),
    **_refuse("truncation", "disabled"),
    # llama.cpp
    **_refuse("multimodal_data generation_prompt", *_EMPTY),
    "lora": ft.unsupported([], or_if=_scales_nothing),
    # vLLM
    **_refuse("documents chat_template prompt_embeds previous_input_messages", *_EMPTY),
    **_refuse("truncate_prompt_tokens"),
    # SGLang
    **_refuse("lora_path lora_id extra_key session_params task decision_layout", *_EMPTY),
    **_refuse("image_data audio_data video_data input_embeds positional_embed_overrides", *_EMPTY),
    **_refuse("multi_item_delimiter_indices token_indices_to_pool", []),
    **_refuse("bidir_prefix_len", 0),
    # Ollama
    **_refuse("template context images suffix", *_EMPTY),
    **_refuse("raw", False),
}
# Fields that change how the reply is sampled, where it ends, or what comes with it.
_REPLY_FIELDS = {
    **_SAMPLERS_WE_LACK,
    # The protocols' own
    **_refuse("n best_of", 1),
    **_refuse("logprobs top_logprobs echo background return_token_ids", 0),
    **_refuse("tool_choice function_call", "none", "auto"),
    **_refuse("response_format", {"type": "text"}),
    **_refuse("output_config output_format sampling_params mcp_servers", *_EMPTY),
    **_refuse("prompt_cache_options", {}),
    **_refuse("prompt_cache_retention", "in_memory", "in-memory"),
    **_refuse("modalities", ["text"], []),
    **_refuse("verbosity", "medium"),
    **dict.fromkeys(BUDGET_FIELDS, ft.unsupported(-1)),
    **_refuse("audio web_search_options moderation"),
    "include": ft.unsupported([], or_if=_asks_no_logprobs),
    # llama.cpp
    **_refuse("response_fields", *_EMPTY),
    **_refuse("n_probs n_indent return_tokens post_sampling_probs grammar_lazy", 0),
    **_refuse("n_cmpl parse_tool_calls", 1),
    **_refuse("min_keep", 0, 1),
    **_refuse("samplers", [], *_LLAMA_CPP_SAMPLERS),
    **_refuse("adaptive_target", -1),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], ft.unsupported(-1, 0, or_if=_is_not_positive)),
    # vLLM
    **_refuse("guided_whitespace_pattern"),
    **_refuse("bad_words allowed_token_ids logprob_token_ids logits_processors", []),
    **_refuse("vllm_xargs repetition_detection", {}),
    **_refuse("use_beam_search watermarking enable_response_messages", 0),
    **_refuse("return_tokens_as_token_ids return_token_offsets return_prompt_text return_token_strs", False),
    **_refuse("include_reasoning", True),
    **_refuse("prompt_logprobs"),
    # SGLang
    **_refuse("structural_tag stop_regex custom_logit_processor custom_params", *_EMPTY),
    **_refuse("require_reasoning watermark", 0),
    **_refuse("return_logprob return_hidden_states return_routed_experts return_indexer_topk", False),
    **_refuse("return_prompt_token_ids return_sampling_mask return_meta_info return_entropy", False),
    **_refuse("stream_reasoning", True),
    **_refuse("beam_width", 1),
}


def request_body(fields: Mapping[str, ft.FieldType], required: Collection[str] = ()) -> ft.FieldType:
    """A route's body: a record of its own `fields`, which refuses the others that are listed above.

    Its check returns the options under our names, and those in Ollama's `options` among the rest.
    """
    others = {name: kind for name, kind in (PROMPT_FIELDS | _REPLY_FIELDS).items() if name not in fields}
    body = ft.record({**fields, **others, "options": _OLLAMA_OPTIONS}, required)

    def check(value: Any, name: str) -> dict[str, Any]:
        checked = body.check(value, name)
        given = checked.get("options", {}) | checked
        return with_our_names({key: each for key, each in given.items() if key in fields})

    return ft.FieldType(check, body.schema)
