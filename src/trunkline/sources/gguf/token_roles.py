"""Which of a GGUF file's tokens are control tokens, and which end a reply.

Files often fail to say, so llama.cpp also knows such tokens by their spelling, and so must we.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_END_SPELLINGS = {
    *(
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|end|>",
        "<|im_end|>",
        "<|ifm|im_end|>",
        "</s>",
        "<eos>",
        "[EOS]",
    ),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<turn|>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<end_of_utterance>"),
    "<\uff5cend▁of▁sentence\uff5c>",
}
# The tokens of fill-in-the-middle prompts. Spellings count only where the file names no token for the role.
_INFILL_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    "<\uff5cfim▁begin\uff5c>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    "<\uff5cfim▁hole\uff5c>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|> "
    "<\uff5cfim▁end\uff5c>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_OLD_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_SENTENCEPIECE_DEFAULTS = {"unknown": 0, "bos": 1, "eos": 2}
# Early Gemma 3 files, such as Ollama's, call this an ordinary token, though no merges can make it.
_GEMMA_TURN = "<start_of_turn>"
_KNOWN_SPELLINGS = _END_SPELLINGS.union([_GEMMA_TURN], *map(str.split, _INFILL_SPELLINGS.values()))


class TokenRoles:
    def __init__(self, metadata: Mapping[str, Any], pieces: Sequence[str]) -> None:
        self._metadata, self._size = metadata, len(pieces)
        self._known = {piece: token for token, piece in enumerate(pieces) if piece in _KNOWN_SPELLINGS}
        if "<end_of_turn>" in self._known or "<|tool_response>" in self._known:
            self._known.pop("</s>", None)  # in Gemma, this is HTML

    def named(self, role: str) -> int | None:
        """The token that the file gives for a role, such as "bos". An id out of range stands for none."""
        candidates = [
            self._metadata.get(f"tokenizer.ggml.{name}_token_id")
            for name in (role, _OLD_NAMES.get(role, role))
        ]
        if self._metadata.get("tokenizer.ggml.model") == "llama":
            candidates.append(_SENTENCEPIECE_DEFAULTS.get(role))
        # A file that has no tokens, and takes them from --tokenizer, can still name ids.
        size = self._size or 2**31 - 1
        return next((token for token in candidates if type(token) is int and 0 <= token < size), None)

    def control_by_spelling(self) -> set[int]:
        infill = map(self._infill_by_spelling, _INFILL_SPELLINGS)
        turn = {self._known[_GEMMA_TURN]} if _GEMMA_TURN in self._known else set()
        return self._ends_by_spelling().union(turn, *infill)

    def ends(self) -> list[int]:
        named = {token for token in map(self.named, _ENDING_ROLES) if token is not None}
        if isinstance(listed := self._metadata.get("tokenizer.ggml.eos_token_ids"), list):  # Ollama's
            named |= {token for token in listed if type(token) is int and token >= 0}
        ends = named.union(self._ends_by_spelling(), *map(self._infill_by_spelling, _ENDING_ROLES))
        known = self._known.keys()
        if known & {"<|call|>", "<|calls|>"} and known & {"<|return|>", "<|flush|>"}:
            ends -= {self._known.get("<|end|>")}  # in Harmony, it ends one of a reply's several messages
        return sorted(ends)

    def _ends_by_spelling(self) -> set[int]:
        return {token for piece, token in self._known.items() if piece in _END_SPELLINGS}

    def _infill_by_spelling(self, role: str) -> set[int]:
        spellings = _INFILL_SPELLINGS.get(role, "").split() if self.named(role) is None else []
        return {self._known[piece] for piece in spellings if piece in self._known}
