"""What the GPU benchmark measures, and the table that it writes."""

from typing import Any, NamedTuple, TypeAlias

Figures: TypeAlias = dict[str, Any]

PROMPT_TOKENS = 2048
DECODE_PROMPT_TOKENS = 512
DOCUMENT_TOKENS = 100_000
USERS = 32

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


class Row(NamedTuple):
    """Each text is formatted with the figures, and left out if one that it names was not measured."""

    work: str
    measured: str
    h200_target: str = ""
    h100_target: str = ""
    references: tuple[str, ...] = ()


_ROWS = [
    Row("Correctness tests", "{checks}"),
    Row(
        f"First token, cold, {PROMPT_TOKENS:,} tokens, over HTTP",
        "{first_token_ms:.1f} ms",
        "60 ms",
        "60 ms",
        (
            "the step alone {prefill_step_ms:.1f} ms",
            "cuBLAS matmuls alone {matmuls_prefill_ms:.1f} ms",
            "transformers {transformers_first_token_ms:.1f} ms",
        ),
    ),
    Row(
        f"Decode, one request after {DECODE_PROMPT_TOKENS} tokens, over HTTP",
        "{decode_rate:.0f} tokens/s",
        "190",
        "145",
        (
            "the steps alone {decode_step_rate:.0f}",
            "cuBLAS matmuls alone {matmuls_decode_rate:.0f}",
            "transformers {transformers_decode_rate:.0f}",
            "memory copies at {memory_rate:,.0f} GB/s",
        ),
    ),
    Row(
        "Multi-turn: hit rate",
        "{hit_rate:.3f}",
        "0.81",
        "0.74",
        ("ideal {ideal_hit_rate:.3f}", "{device_tokens:,} tokens on the card, {host_tokens:,} on the host"),
    ),
    Row(
        "Multi-turn: mean first token",
        "{turn_mean_seconds:.3f} s",
        "0.25 s",
        references=("median {turn_median_seconds:.3f} s, P90 {turn_p90_seconds:.3f} s",),
    ),
    Row("Multi-turn: input", "{input_rate:,.0f} tokens/s", "125,000", "90,000"),
    Row(
        f"{USERS} users on one {DOCUMENT_TOKENS:,}-token document: tokens computed",
        "{document_computed_tokens:,}",
        "once",
        "once",
        ("the fewest possible {document_minimum_tokens:,}", "all answered in {document_seconds:.1f} s"),
    ),
    Row(
        "The same: decode, against each reading the prefix",
        "{document_speedup:.1f} times",
        "5 times",
        "5 times",
        ("{document_shared_rate:,.0f} against {document_apart_rate:,.0f} tokens/s",),
    ),
    Row(
        "Host restore",
        "{restore_share:.0%} of the link",
        "80%",
        "80%",
        (
            "{restore_rate:.1f} of {link_to_device_rate:.1f} GB/s",
            "offload {offload_rate:.1f} of {link_to_host_rate:.1f} GB/s",
        ),
    ),
]


def markdown(figures: Figures) -> str:
    card = figures.get("card", "")
    lines = [
        f"Llama-3.1-8B's shape in bfloat16, with random weights, on one {card or 'card'}.",
        "",
        "| Work | Measured | Target | In the same run |",
        "|---|---|---|---|",
    ]
    for row in _ROWS:
        target = row.h200_target if "H200" in card else row.h100_target if "H100" in card else ""
        references = "; ".join(filter(None, (_fill(text, figures) for text in row.references)))
        lines.append(
            f"| {row.work} | {_fill(row.measured, figures) or 'not measured'} | {target} | {references} |"
        )
    for section, error in figures.get("errors", {}).items():
        lines += ["", f"The section `{section}` failed: {error}"]
    return "\n".join(lines) + "\n"


def _fill(text: str, figures: Figures) -> str:
    try:
        return text.format_map(figures)
    except KeyError:
        return ""
