"""A model's vocabulary.

`tokenizer.json` is read by the `tokenizers` library alone: transformers' tokenizer classes import torch,
which would cost this process some 300 MiB and several seconds.
"""

import copy
import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import tokenizers

from trunkline.errors import RequestError, StartupError
from trunkline.records import Namespace, Tokens
from trunkline.sources.source import ModelSource, TokenizerJson
from trunkline.text.encoders import MarkedEncoder, RawEncoder
from trunkline.text.markup import Markup
from trunkline.text.tokenization_cache import TokenizationCache

_SLICE_CHARS = 2**17
_PLAUSIBLE_BYTES_PER_TOKEN = 8
_SAFE_BYTES = 2**20  # to tokenize whole, even if each is a token
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add to its count
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_BY_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer(ABC):
    """Given a `namespace`, a call remembers its work for that namespace. The ids are the same either way."""

    special_tokens: frozenset[int] = frozenset()
    eos_tokens: frozenset[int] = frozenset()
    added_tokens: Mapping[str, bool] = MappingProxyType({})  # each one's spelling, and whether it is special

    @abstractmethod
    def encode(
        self, text: str, *, add_special_tokens: bool, namespace: Namespace | None = None
    ) -> Tokens: ...

    @abstractmethod
    def encode_with_cuts(
        self, text: str, cuts: Sequence[int], *, namespace: Namespace | None = None
    ) -> tuple[Tokens, list[int]]:
        """The tokens of a rendered chat, and how many of them lie wholly before each character offset."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. This may be part of a character."""

    def for_markup(self, markup: Markup) -> "Tokenizer":
        """For rendered chats: only marked spellings become control tokens. Both share one cache."""
        return self

    def count_if_far_over(self, text: str, limit: int, *, namespace: Namespace | None = None) -> int | None:
        """A count above `limit` that a huge text is sure to reach, found without tokenizing all of it.

        Tokenizing takes hundreds of bytes for each character, so a text that cannot fit is not tried whole.
        """
        if len(text) <= _SLICE_CHARS:
            return None
        if namespace is not None:
            text = self._not_remembered(text, namespace)
            size_bytes = len(text.encode(errors="surrogatepass"))
            if size_bytes <= min(_PLAUSIBLE_BYTES_PER_TOKEN * limit, _SAFE_BYTES):
                return None  # it may well fit, and then counting would double the work
        return self.count_if_over(text, limit)

    def count_if_over(self, text: str, limit: int) -> int | None:
        """A lower bound above `limit`, from as few slices of the text as it takes."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            tokens, _ = self.encode_with_cuts(text[start : start + _SLICE_CHARS], ())
            count += len(tokens) - _TOKENS_PER_CUT
            if count > limit:
                return count
        return None

    def forget(self, tenant: str) -> None:  # noqa: B027
        """Erases what is remembered of a tenant's texts."""

    def _not_remembered(self, text: str, namespace: Namespace) -> str:
        return text


class FileTokenizer(Tokenizer):
    def __init__(self, definition: TokenizerJson, eos_token: str | None) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition.text)
        except Exception as error:  # the library raises the base class
            raise StartupError(
                f"cannot read {definition.origin}: {error}. Pass --tokenizer to use another tokenizer."
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        eos = self._backend.token_to_id(eos_token) if eos_token else None
        self.eos_tokens = frozenset(() if eos is None else (eos,))
        self._is_byte_level = self._spell("Ġ") == " "
        # Gemma adds runs of spaces as tokens, and spells them as its pieces are spelled.
        self._bytes: dict[int, bytes] = {
            token: entry.content.encode()
            for token, entry in added.items()
            if self._is_byte_level or entry.special or "▁" not in entry.content
        }
        self.added_tokens = {entry.content: entry.special for entry in added.values()}
        self._encoder = RawEncoder(self._backend)
        self._cache = TokenizationCache()

    def for_markup(self, markup: Markup) -> Tokenizer:
        marked = copy.copy(self)
        marked._encoder = MarkedEncoder(self._backend, markup)
        return marked

    def encode(self, text: str, *, add_special_tokens: bool, namespace: Namespace | None = None) -> Tokens:
        if not add_special_tokens:
            return self.encode_with_cuts(text, (), namespace=namespace)[0]
        if namespace is not None and self._encoder.bounds:
            return self._add_special_tokens(self._cache.encode(namespace, self._encoder, text, ())[0])
        # Only the batch calls release the interpreter lock.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=True)
        return array("i", encoding.ids)

    def encode_with_cuts(
        self, text: str, cuts: Sequence[int], *, namespace: Namespace | None = None
    ) -> tuple[Tokens, list[int]]:
        if namespace is not None and self._encoder.bounds:
            return self._cache.encode(namespace, self._encoder, text, cuts)
        tokens, ends = self._encoder.encode(text, with_ends=bool(cuts))
        return tokens, [bisect_right(ends or (), cut) for cut in cuts]

    def forget(self, tenant: str) -> None:
        self._cache.forget(tenant)

    def decode(self, tokens: Sequence[int]) -> str:
        if self._is_byte_level:  # the library would take an added "ü" for the byte that it usually stands for
            return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        text: str = self._backend.decode_batch([list(tokens)], skip_special_tokens=False)[0]
        return text

    def token_bytes(self, token: int) -> bytes:
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._find_bytes(token)
        return known

    def _not_remembered(self, text: str, namespace: Namespace) -> str:
        return self._cache.not_remembered(namespace, self._encoder, text)

    def _add_special_tokens(self, tokens: Tokens) -> Tokens:
        """Encodes a one-token text to see what the tokenizer adds around it, and adds that to `tokens`."""
        probe = self._backend.encode(min(self._encoder.bounds))
        index = probe.special_tokens_mask.index(0)
        return array("i", probe.ids[:index]) + tokens + array("i", probe.ids[index + 1 :])

    def _find_bytes(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None:  # models pad their vocabulary
            return b""
        if self._is_byte_level and all(char in _BYTE_BY_CHAR for char in piece):
            return bytes(_BYTE_BY_CHAR[char] for char in piece)
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._spell(piece).encode()

    def _spell(self, piece: str) -> str:
        decoder = self._backend.decoder
        # Decoders strip the first piece's leading space, so another piece goes first.
        text: str = decoder.decode(["a", piece])[1:] if decoder else " " + piece
        return text


class IdTokenizer(Tokenizer):
    """For random weights that come with no vocabulary."""

    _REFUSAL = "this model has no tokenizer, so a prompt must be a list of token ids"

    def encode(self, text: str, *, add_special_tokens: bool, namespace: Namespace | None = None) -> Tokens:
        raise RequestError(self._REFUSAL, "prompt")

    def encode_with_cuts(
        self, text: str, cuts: Sequence[int], *, namespace: Namespace | None = None
    ) -> tuple[Tokens, list[int]]:
        raise RequestError(self._REFUSAL, "messages")

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f"{token} " for token in tokens)

    def token_bytes(self, token: int) -> bytes:
        return b"%d " % token


def load_tokenizer(source: ModelSource, *, required: bool) -> Tokenizer:
    if definition := source.tokenizer_json():
        return FileTokenizer(definition, source.special_tokens().get("eos_token"))
    if required:
        raise StartupError(f"{source.path} has no tokenizer.json; only --load-format dummy runs without one")
    return IdTokenizer()
