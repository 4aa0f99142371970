"""Turns SentencePiece's scores into the list of merges that the `tokenizers` library needs."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np


def merges_from_scores(pieces: Sequence[str], scores: Sequence[float]) -> list[str]:
    """Each merge is two pieces with a space between them. Raises ValueError if no list gives the same ids.

    SentencePiece joins the two neighbours that make the best piece, and the leftmost of equally good ones.
    So every cut of a piece into two others is a merge. Their order among themselves has no effect, since
    a piece's characters always reach it by the same cut.
    """
    values = np.array(scores, np.float64)
    if np.isnan(values).any():
        raise ValueError("one of its scores is not a number")
    known = set(pieces)
    _check_characters(pieces, known)
    _, group, group_sizes = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.flatnonzero(group_sizes[group] > 1).tolist()
    _check_ties({pieces[index]: scores[index] for index in tied}, known)
    # Runs of spaces share a score. With the longest first, the leftmost run grows before another begins.
    order = np.lexsort((-np.array(list(map(len, pieces))), -values))
    return _cuts(map(pieces.__getitem__, order.tolist()), known)


def _cuts(pieces: Iterable[str], known: set[str]) -> list[str]:
    is_known = known.__contains__
    return [
        f"{left} {right}"
        for piece in pieces
        for left in filter(is_known, accumulate(piece[:-1]))
        if (right := piece[len(left) :]) in known
    ]


def _check_characters(pieces: Sequence[str], known: set[str]) -> None:
    """The library turns a character that is no piece into bytes at once, where SentencePiece may merge it."""
    if missing := set("".join(pieces)) - known:
        suspects = (piece for piece in pieces if piece[0] in missing or piece[-1] in missing)
        for merge in _cuts(suspects, known | missing):
            if absent := missing.intersection(merge.split(" ")):
                raise ValueError(f"a merge needs the character {min(absent)!r}, which is not a token")


def _check_ties(tied: dict[str, float], known: set[str]) -> None:
    """A list cannot say "the leftmost", so two merges with one score must not compete for a piece."""
    mixed = (piece for piece in tied if len(set(piece)) > 1)
    merges = [merge.split(" ") for merge in _cuts(mixed, known)]
    by_right = {(tied[left + right], right): left + right for left, right in merges}
    for left, right in merges:
        piece = left + right
        if (rival := by_right.get((tied[piece], left), piece)) != piece:
            raise ValueError(f"the overlapping tokens {rival!r:.40} and {piece!r:.40} have the same score")
