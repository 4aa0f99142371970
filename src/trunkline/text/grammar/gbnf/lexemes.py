"""Chooses the parts of a grammar that llguidance's lexer is to match, and leaves the rest to its parser.

The lexer is far faster, so lexemes should be large. But it goes on for as long as any lexeme can, and never
backtracks: given the lexemes `[0-9]+` and `"0"`, in that order, no text would ever end. So we run the lexer
on every text at once, as an automaton. Wherever one lexeme can end while another goes on with the character
that would follow, the one that goes on is split into its parts. Single characters are always safe.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from trunkline.text.grammar.gbnf.syntax import (
    Alternatives,
    Characters,
    Concatenation,
    Node,
    Reference,
    Repetition,
    Token,
)

_MAX_WORK = 300_000  # states made or visited, at about a microsecond each
# A set of characters has a bit for each of ASCII. The lexer reads bytes, and the other characters share first
# bytes, so they all have one bit. The last bit stands for a token.
_NOT_ASCII, _TOKEN = 128, 129


class Lexemes:
    """Contains the nodes that may be lexemes. References are looked through."""

    def __init__(self, rules: Mapping[str, Node]) -> None:
        self.rules = rules
        self._is_regular: dict[Node, bool] = {}
        self._split: set[Node] = set()
        self._work_left = _MAX_WORK
        self._only_characters = False
        try:
            while rules["root"] not in self and (overrunning := _Automaton(self).find_overrunning()):
                self._split |= overrunning
        except _TooLargeError:
            self._only_characters = True

    def __contains__(self, node: Node) -> bool:
        if isinstance(node, Reference):
            return self.is_regular(node) and self.rules[node.name] in self
        if self._only_characters:
            return isinstance(node, Characters)
        return self.is_regular(node) and node not in self._split

    def is_regular(self, node: Node) -> bool:
        """Whether it is free of tokens and of recursion."""
        if node not in self._is_regular:
            self._is_regular[node] = False  # for a rule that leads back to itself
            match node:
                case Characters():
                    self._is_regular[node] = True
                case Reference(name):
                    self._is_regular[node] = self.is_regular(self.rules[name])
                case Concatenation(parts) | Alternatives(parts):
                    self._is_regular[node] = all(map(self.is_regular, parts))
                case Repetition(part):
                    self._is_regular[node] = self.is_regular(part)
        return self._is_regular[node]

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise _TooLargeError


class _TooLargeError(Exception):
    pass


@dataclass(eq=False, slots=True)
class _State:
    """It reads one of its `characters`, if it has any, and then goes on to each of its `successors`."""

    successors: "list[_State]" = field(default_factory=list)
    characters: int = 0
    lexeme: Node | None = None  # that it is inside of


class _Automaton:
    """Allows more than the grammar: it does not count, and a recursive rule returns to all of its callers."""

    def __init__(self, lexemes: Lexemes) -> None:
        self._lexemes = lexemes
        self._recursive_rules: dict[str, tuple[_State, _State]] = {}  # each one's entry and exit
        self._start = _State([self._add(Reference("root"), _State(), None)])

    def find_overrunning(self) -> set[Node]:
        """The lexemes that can take a character with which the next lexeme should have begun."""
        overrunning: set[Node] = set()
        pending = [frozenset([self._start])]
        seen = set(pending)
        while pending:
            going_on, beginning = self._next_readers(pending.pop())
            first_characters = reduce(or_, (state.characters for state in beginning), 0)
            overrunning |= {
                each.lexeme for each in going_on if each.characters & first_characters and each.lexeme
            }
            unseen = set(self._by_character(going_on | beginning)) - seen
            seen |= unseen
            pending += unseen
        return overrunning

    def _add(self, node: Node, after: _State, lexeme: Node | None) -> _State:
        """Returns the state at which `node` begins."""
        self._lexemes.spend(1)
        if lexeme is None and not isinstance(node, Reference) and node in self._lexemes:
            return _State([self._add(node, _State([after]), node)])
        match node:
            case Characters(ranges):
                bits = ((2 << min(high, _NOT_ASCII)) - (1 << min(low, _NOT_ASCII)) for low, high in ranges)
                return _State([after], reduce(or_, bits), lexeme)
            case Token():
                return _State([_State([after])], 1 << _TOKEN)
            case Reference(name) if self._lexemes.is_regular(node):
                return self._add(self._lexemes.rules[name], after, lexeme)
            case Reference(name):
                return self._call(name, after)
            case Concatenation(parts):
                for part in reversed(parts):
                    after = self._add(part, after, lexeme)
                return after
            case Alternatives(parts):
                return _State([self._add(part, after, lexeme) for part in parts], lexeme=lexeme)
            case Repetition(part, fewest, most):
                end = _State([after], lexeme=lexeme)
                start = self._add(part, end, lexeme)
                if most != 1:
                    end.successors.append(start)
                return start if fewest else _State([start, after], lexeme=lexeme)

    def _call(self, name: str, after: _State) -> _State:
        if name not in self._recursive_rules:
            entry, end = self._recursive_rules[name] = _State(), _State()
            entry.successors.append(self._add(self._lexemes.rules[name], end, None))
        entry, end = self._recursive_rules[name]
        end.successors.append(after)
        return entry

    def _next_readers(self, have_read: frozenset[_State]) -> tuple[set[_State], set[_State]]:
        """The states that may read the next character: in the same lexeme, and in a new one."""
        readers: dict[bool, set[_State]] = {False: set(), True: set()}
        pending = [(following, state is self._start) for state in have_read for following in state.successors]
        seen = set()
        while pending:
            state, has_left = visit = pending.pop()
            if visit in seen:
                continue
            seen.add(visit)
            has_left |= state.lexeme is None
            if state.characters:
                readers[has_left].add(state)
            else:
                pending += [(following, has_left) for following in state.successors]
        self._lexemes.spend(len(seen))
        return readers[False], readers[True]

    def _by_character(self, readers: set[_State]) -> Iterator[frozenset[_State]]:
        """For each class of characters that `readers` treat alike, those of them that read it."""
        classes = [-1]
        for characters in {state.characters for state in readers}:
            classes = [part for each in classes for part in (each & characters, each & ~characters) if part]
        self._lexemes.spend(len(classes) * len(readers) // 8)
        return (frozenset(state for state in readers if state.characters & each) for each in classes)
