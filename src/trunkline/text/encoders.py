"""One call of the `tokenizers` library: for raw text, or for a rendered chat with marked control tokens."""

import re
import secrets
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from trunkline.records import Tokens
from trunkline.text.markup import Markup
from trunkline.text.string_finder import StringFinder

_MAX_OFFSETS_AT_ONCE = 2**17  # the library holds the interpreter lock while it lists them


class Encoded(NamedTuple):
    tokens: Tokens
    ends: Sequence[int] | None  # each token's end in the text, if that was asked for


class RawEncoder:
    """Whatever spells an added token becomes that token."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        # All added tokens are searched for, since another one can overlap a bound and so cancel it.
        added = [entry for entry in backend.get_added_tokens_decoder().values() if not entry.normalized]
        self.find_added = StringFinder([entry.content for entry in added]).find
        # Bounds are the tokens that the library finds in any context, so a text may be cut at them.
        self.bounds = frozenset(
            entry.content
            for entry in added
            if entry.special and not entry.single_word and entry.content == entry.content.strip()
        )

    def encode(self, text: str, *, with_ends: bool) -> Encoded:
        return _encode(self._backend, text, with_ends=with_ends)


class MarkedEncoder(RawEncoder):
    """Only marked spellings become control tokens.

    A text that has others goes to a second tokenizer, which shares the first one's model and knows the
    control tokens only by secret aliases. So the library still does all else to it: it normalizes, lets
    tokens swallow white space, and puts a space only where the whole text would get one.
    """

    def __init__(self, backend: tokenizers.Tokenizer, markup: Markup) -> None:
        super().__init__(backend)
        self._markup = markup
        self.find_added = markup.find_marked
        self.bounds = frozenset(map(markup.mark, self.bounds & markup.writable))
        self._aliased = tokenizers.Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._aliased, stage, getattr(backend, stage))
        added = backend.get_added_tokens_decoder()
        self._control = {
            token: each.content for token, each in added.items() if each.content in markup.control
        }
        self._token_by_marked = {
            markup.mark(spelling): token
            for token, spelling in self._control.items()
            if spelling in markup.writable
        }
        secret = secrets.randbits(128)
        self._aliases = {token: f"\U0010fffd{secret}:{token};" for token in self._token_by_marked.values()}
        names = {token: each.content for token, each in added.items() if token not in self._control}
        names |= self._aliases
        self._aliased.add_tokens([_renamed(added[token], name) for token, name in names.items()])
        self._original = {self._aliased.token_to_id(name): token for token, name in names.items()}

    def encode(self, text: str, *, with_ends: bool) -> Encoded:
        marked = list(self._markup.find_marked(text))
        plain = self._markup.unmark(text)
        if not any(self._markup.find_unmarked(text)):
            encoded = super().encode(plain, with_ends=with_ends)
            # A normalizer can still make a control token out of other characters.
            control = list(filter(self._control.__contains__, encoded.tokens))
            if control == [self._token_by_marked[each[0]] for each in marked]:
                return encoded
        return self._encode_aliased(plain, marked)

    def _encode_aliased(self, plain: str, marked: list[re.Match[str]]) -> Encoded:
        text, alias_ends, growth = self._put_aliases(plain, marked)
        raw_tokens, raw_ends = _encode(self._aliased, text, with_ends=True)
        assert raw_ends is not None
        # The library finds some added tokens only between words. Elsewhere their spelling is text.
        found = [
            each
            for each, end in zip(marked, alias_ends, strict=True)
            if self._original.get(raw_tokens[min(bisect_left(raw_ends, end), len(raw_tokens) - 1)])
            in self._aliases
        ]
        if len(found) < len(marked):
            return self._encode_aliased(plain, found)
        tokens, ends, start = array("i"), array("i"), 0
        for token, raw_end in zip(raw_tokens, raw_ends, strict=True):
            end = raw_end - growth[bisect_right(alias_ends, raw_end)]
            if token in self._original:
                pieces = [self._original[token]]
            elif token in self._control:
                pieces = self._spell_out(token, plain[start:end])
            else:
                pieces = [token]
            tokens.extend(pieces)
            ends.extend([end] * len(pieces))
            start = end
        return Encoded(tokens, ends)

    def _put_aliases(self, plain: str, marked: list[re.Match[str]]) -> tuple[str, list[int], list[int]]:
        """Also gives each alias's end, and how much longer the first n aliases make the text."""
        pieces, ends, growth, start = [], [], [0], 0
        for each in marked:
            alias = self._aliases[self._token_by_marked[each[0]]]
            pieces += [plain[start : each.start()], alias]
            growth.append(growth[-1] + len(alias) - len(each[0]))
            ends.append(each.end() + growth[-1])
            start = each.end()
        return "".join([*pieces, plain[start:]]), ends, growth

    def _spell_out(self, token: int, source: str) -> list[int]:
        """For a control token that is also a piece of the model, as in SentencePiece vocabularies."""
        model, normalizer, spelling = self._backend.model, self._backend.normalizer, self._control[token]
        if spelling not in source and not (normalizer and spelling in normalizer.normalize_str(source)):
            return [token]  # it stands for characters that the vocabulary lacks
        pieces = []
        for character in spelling:
            own = [piece.id for piece in model.tokenize(character)]
            as_bytes = [model.token_to_id(f"<0x{byte:02X}>") for byte in character.encode()]
            pieces += as_bytes if token in own and None not in as_bytes else own
        return pieces


def _renamed(entry: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        name,
        single_word=entry.single_word,
        lstrip=entry.lstrip,
        rstrip=entry.rstrip,
        normalized=entry.normalized,
    )


def _encode(backend: tokenizers.Tokenizer, text: str, *, with_ends: bool) -> Encoded:
    # Only the batch calls release the interpreter lock. A batch of many would take the model's cores.
    encode = backend.encode_batch if with_ends else backend.encode_batch_fast
    (encoding,) = encode([text], add_special_tokens=False)
    tokens = array("i", encoding.ids)
    if not with_ends:
        return Encoded(tokens, None)
    is_short = len(tokens) <= _MAX_OFFSETS_AT_ONCE
    offsets: Iterable[Any] = (
        encoding.offsets if is_short else map(encoding.token_to_chars, range(len(tokens)))
    )
    return Encoded(tokens, array("i", [end for _, end in offsets]))
