"""Distinguishes the control tokens that a template writes from the same characters in users' text.

A control token's spelling is *marked* wherever it comes from the template: in its source, and in `bos_token`
and the like. A mark is a lone surrogate in place of the first character. No valid text holds one, and it
changes no length. Only marked spellings become control tokens, so users' text needs no escaping, and stays
text however a template cuts or joins it.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from trunkline.text.string_finder import StringFinder

_FIRST_SURROGATE = 0xD800
_ROLES = frozenset({"system", "user", "assistant", "tool"})
_WORD = re.compile(r"[^\W\d_]+")
_SIGN = re.compile(r"\W")
_BRACKETED = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")
_ENCLOSED = re.compile(r"[<\[\]\uff5c].{2,}[>\[\]\uff5c]")
_BARRED = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"[{%]")


class Markup:
    def __init__(self, added: Mapping[str, bool], literals: Sequence[str] = (), ours: str = "") -> None:
        """`added` maps a vocabulary's added tokens to whether each is special.

        `literals` are the strings in a template's source. `ours` has the markers that we may write for it.
        """
        special = {token for token in added if added[token] and token.strip() and token not in _ROLES}
        # Of the others, some are markup, as Qwen's <tool_call>, and some are words, as Gemma's <table>.
        bracketed = set(filter(_BRACKETED.fullmatch, added)) - special
        own = {token for token in added if _ENCLOSED.fullmatch(token) and token in ours}
        candidates = special | bracketed | own
        source = "\0".join(literals)
        written = {found[0] for found in StringFinder(candidates).find(source)}
        fragments = _Fragments(source, written)
        spellable = filter(fragments.can_spell, candidates)
        self.composable = frozenset(
            each for each in spellable if each in special or fragments.has_start_of(each)
        )
        self.reasoning = frozenset(filter(_REASONING.search, candidates))
        known = written | self.composable | self.reasoning | own
        # A model can write these in a reply's text, but they play no part in a chat's structure.
        self.idle = frozenset(filter(_BARRED.fullmatch, bracketed)) - known
        self.writable = frozenset(known | self.idle)
        self.control = frozenset(special | self.writable)
        openers = sorted({token[0] for token in self.writable})
        self._marks = {opener: chr(_FIRST_SURROGATE + number) for number, opener in enumerate(openers)}
        self._find_writable = StringFinder(self.writable).find
        self.find_marked = StringFinder([self._marks[token[0]] + token[1:] for token in self.writable]).find
        self.find_unmarked = StringFinder(self.control).find
        # Finds unmarked spellings that the template may have concatenated, as in `'<|' + role + '|>'`.
        self.find_composable = StringFinder(self.composable).find

    def mark(self, text: str) -> str:
        """Marks every control token in text that comes from the template or from us."""
        return self.mark_at(text, self._find_writable(text))

    def mark_at(self, text: str, spellings: Iterable[re.Match[str]]) -> str:
        pieces, start = [], 0
        for spelling in spellings:
            pieces += [text[start : spelling.start()], self._marks[spelling[0][0]]]
            start = spelling.start() + 1
        return "".join([*pieces, text[start:]])

    def unmark(self, text: str) -> str:
        for opener, mark in self._marks.items():
            text = text.replace(mark, opener)
        return text


class _Fragments:
    """The text of a template's source besides whole control tokens, from which it might build others."""

    def __init__(self, source: str, tokens: Collection[str]) -> None:
        for token in sorted(tokens, key=len, reverse=True):
            source = source.replace(token, "\0")
        self._text = _PLACEHOLDER.sub("\0", source) + "\0"
        self._characters = set(source)
        self._words = {"", *_ROLES, *_WORD.findall(self._text.lower())}

    def can_spell(self, token: str) -> bool:
        if token[0].isalnum() or not self._characters.issuperset(_SIGN.findall(token)):
            return False
        return all(map(self._has_word, _WORD.findall(token.lower())))

    def has_start_of(self, token: str) -> bool:
        """Whether some fragment ends partway through `token`."""
        return any(token[:length] + "\0" in self._text for length in range(2, len(token)))

    def _has_word(self, word: str) -> bool:
        return any(word[:cut] in self._words and word[cut:] in self._words for cut in range(len(word)))
