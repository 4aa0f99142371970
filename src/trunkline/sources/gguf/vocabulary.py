"""Rebuilds the tokenizer that a GGUF file's metadata describes, so that it gives llama.cpp's ids."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import compress, repeat
from pathlib import Path
from typing import Any, cast

from tokenizers.pre_tokenizers import ByteLevel

from trunkline.errors import StartupError
from trunkline.sources.gguf.merges import merges_from_scores
from trunkline.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from trunkline.sources.gguf.token_roles import TokenRoles
from trunkline.sources.source import TokenizerJson

_Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # in `tokenizer.ggml.token_type`
_SPACE = "▁"  # as SentencePiece writes it
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}  # byte-level vocabularies write these as themselves
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_TEMPLATE_KEY = "tokenizer.chat_template"


def tokenizer_json(metadata: Mapping[str, Any], path: Path) -> TokenizerJson:
    try:
        definition = _Vocabulary(metadata).definition()
    except ValueError as error:
        raise StartupError(
            f"cannot rebuild the tokenizer of {path}: {error}. "
            "Pass --tokenizer with the original model's name or folder."
        ) from None
    return TokenizerJson(json.dumps(definition, separators=(",", ":")), path)


def adds_bos(metadata: Mapping[str, Any]) -> bool:
    """Whether every prompt begins with the start token."""
    kind, name = (str(metadata.get(f"tokenizer.ggml.{key}")) for key in ("model", "pre"))
    if "gemma4" in (kind, name):  # early files deny that they need it
        return True
    usually = kind == "llama" or (name in PRE_TOKENIZERS and PRE_TOKENIZERS[name].add_bos)
    return bool(metadata.get("tokenizer.ggml.add_bos_token", usually))


def spellings(metadata: Mapping[str, Any]) -> dict[int, str]:
    """The ordinary tokens, by id."""
    pieces, kinds = _pieces_if_any(metadata), metadata.get("tokenizer.ggml.token_type")
    if not isinstance(kinds, list):
        return dict(enumerate(pieces))
    typed = enumerate(zip(pieces, kinds, strict=False))
    return {token: piece for token, (piece, kind) in typed if kind in (_NORMAL, _BYTE)}


def special_tokens(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Spellings by role, under transformers' names."""
    pieces = _pieces_if_any(metadata)
    roles = TokenRoles(metadata, pieces)
    tokens = {f"{name}_token": roles.named(role) for name, role in _ROLES.items()}
    return {name: pieces[token] for name, token in tokens.items() if pieces and token is not None}


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end a reply. They are known even if the tokenizer cannot be rebuilt."""
    return TokenRoles(metadata, _pieces_if_any(metadata)).ends()


def chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By name. The one without a name is "default"."""
    keys = {
        key.removeprefix(f"{_TEMPLATE_KEY}."): key for key in metadata if key.startswith(f"{_TEMPLATE_KEY}.")
    }
    keys["default"] = _TEMPLATE_KEY
    return {name: source for name, key in keys.items() if isinstance(source := metadata.get(key), str)}


def _pieces_if_any(metadata: Mapping[str, Any]) -> list[str]:
    pieces: Any = metadata.get("tokenizer.ggml.tokens")
    return pieces if _is_list_of(pieces, str) else []


def _is_list_of(value: Any, *kinds: type) -> bool:
    """All of a GGUF array's items have one type."""
    return isinstance(value, list) and all(type(item) in kinds for item in value[:1])


class _Vocabulary:
    """Raises ValueError with the reason why the tokenizer cannot be rebuilt."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        pieces = self._array("tokens", str)
        self._pieces = [piece or f"[EMPTY_{token}]" for token, piece in enumerate(pieces)]
        self._types = [_NORMAL] * len(pieces)
        if "tokenizer.ggml.token_type" in metadata:
            self._types = self._per_token("token_type", int)
        self._drop_padding()
        self._ids = dict(zip(self._pieces, range(len(self._pieces)), strict=True))
        if not self._ids:
            raise ValueError("it has no tokens")
        if len(self._ids) < len(self._pieces):
            raise ValueError(f"it has the token {Counter(self._pieces).most_common(1)[0][0]!r:.40} twice")
        self._roles = TokenRoles(metadata, self._pieces)
        for token in self._roles.control_by_spelling():
            self._types[token] = _CONTROL
        # These are found in a text before anything is merged.
        self._added = {
            self._pieces[token]: kind
            for token, kind in enumerate(self._types)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        }

    def definition(self) -> _Json:
        kinds = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        kind = self._value("model", str, "")
        if kind not in kinds:
            raise ValueError(f"its kind, {kind!r:.40} in tokenizer.ggml.model, is not known")
        if kind != "llama" and self._value("metaspace.prepend_scheme", str, "never") != "never":
            raise ValueError("it sets tokenizer.ggml.metaspace.prepend_scheme")
        return {
            "version": "1.0",
            "added_tokens": self._added_tokens(),
            **kinds[kind](),
            "post_processor": self._post_processor(),
        }

    def _byte_level(self) -> _Json:
        name = self._value("pre", str, "")
        if name == "gemma4":
            return self._gemma4()
        if not name:
            raise ValueError("it names no pre-tokenizer in tokenizer.ggml.pre")
        if name not in PRE_TOKENIZERS:
            raise ValueError(f"its pre-tokenizer, {name!r:.40} in tokenizer.ggml.pre, is not known")
        rule = PRE_TOKENIZERS[name]
        steps = [*map(_split, rule.patterns), _BYTE_LEVEL]
        # A byte that has no token is lost. The library would also merge its two neighbours.
        missing = {ord(char) for char in ByteLevel.alphabet() if char not in self._ids} - _NEVER_IN_UTF8
        if missing:
            steps.append(
                _split("[" + "".join(rf"\x{{{code:x}}}" for code in sorted(missing)) + "]", "Removed")
            )
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": _BYTE_LEVEL,
            "model": self._model(self._stored_merges(), ignore_merges=rule.ignore_merges),
        }

    def _gemma4(self) -> _Json:
        return {
            **_space_handling(add_prefix=False),
            "pre_tokenizer": _split(r"\n+"),
            "model": self._model(self._stored_merges(), byte_fallback=True),
        }

    def _sentencepiece(self) -> _Json:
        # Merging sees a text's spaces as "▁", and never sees an added token unless spaces spell it.
        is_seen = [
            " " not in piece and (piece not in self._added or _SPACE in piece) for piece in self._pieces
        ]
        scores = list(compress(self._per_token("scores", float, int), is_seen))
        merges = merges_from_scores(list(compress(self._pieces, is_seen)), scores)
        unknown = self._roles.named("unknown")
        return {
            **_space_handling(add_prefix=self._value("add_space_prefix", bool, True)),
            "model": self._model(
                merges,
                byte_fallback=True,
                unk_token=None if unknown is None else self._pieces[unknown],
            ),
        }

    def _model(self, merges: list[str], **options: Any) -> _Json:
        # Strings load faster than pairs, but the library would skip one that looks like a file's heading.
        needs_pairs = any(map(str.startswith, merges, repeat("#version")))
        written = [merge.split(" ") for merge in merges] if needs_pairs else merges
        return {"type": "BPE", **options, "vocab": self._ids, "merges": written}

    def _stored_merges(self) -> list[str]:
        merges = list(dict.fromkeys(self._array("merges", str)))  # a repeat must not lower a merge's rank
        # The library refuses any other merge that makes no token, far quicker than we could. This one it
        # would panic on.
        if _most_bytes(merges) - len(" ") > _most_bytes(self._pieces):
            raise ValueError("one of its merges is longer than any token")
        return merges

    def _added_tokens(self) -> list[_Json]:
        # Only its name shows that a model is Phi-3, whose added tokens swallow the white space after them.
        name = str(self._metadata.get("general.name")).lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        return [
            {
                "id": self._ids[piece],
                "content": piece,
                "special": kind != _USER_DEFINED,
                "rstrip": is_phi3 and piece not in ("<unk>", "<s>", "<|endoftext|>"),
                "lstrip": False,
                "single_word": False,
                "normalized": False,
            }
            for piece, kind in self._added.items()
        ]

    def _post_processor(self) -> _Json:
        self._value("add_bos_token", bool, False)  # refuses another type
        before = ["bos"] if adds_bos(self._metadata) else []
        after = ["eos"] if self._value("add_eos_token", bool, False) else []
        tokens = {}
        for role in before + after:
            if (token := self._roles.named(role)) is None:
                raise ValueError(f"it adds a token to every text, but has no tokenizer.ggml.{role}_token_id")
            tokens[role] = {"id": role, "ids": [token], "tokens": [self._pieces[token]]}
        steps = [{"SpecialToken": {"id": role, "type_id": 0}} for role in before + after]
        steps.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
        return {"type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": tokens}

    def _drop_padding(self) -> None:
        """Converters invent tokens for the embedding's spare rows. These have no text."""
        while self._pieces and self._types[-1] == _UNUSED and self._pieces[-1].startswith("[PAD"):
            del self._pieces[-1], self._types[-1]

    def _value(self, name: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{name}", default)
        if not isinstance(value, kind):
            raise ValueError(f"tokenizer.ggml.{name} has the wrong type")
        return value

    def _array(self, name: str, *kinds: type) -> list[Any]:
        values = self._metadata.get(f"tokenizer.ggml.{name}")
        if not _is_list_of(values, *kinds):
            raise ValueError(
                f"tokenizer.ggml.{name} " + ("is missing" if values is None else "has the wrong type")
            )
        return cast(list[Any], values)

    def _per_token(self, name: str, *kinds: type) -> list[Any]:
        values, size = self._array(name, *kinds), len(self._pieces)
        if len(values) < size:
            raise ValueError(f"tokenizer.ggml.{name} has {len(values):,} items for {size:,} tokens")
        return values[:size]


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _split(pattern: str, behavior: str = "Isolated") -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _space_handling(*, add_prefix: bool) -> _Json:
    """The normalizer and decoder. The prefix goes before the text, and after each added token in it."""
    normalizers: list[_Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if add_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
