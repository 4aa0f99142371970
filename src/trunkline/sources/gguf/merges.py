"""Turns SentencePiece's scores into the list of merges that the `tokenizers` library needs."""

from collections import Counter
from collections.abc import Mapping


def merges_from_scores(scores: Mapping[str, float]) -> list[str]:
    """Each merge is two pieces and a space between them. Raises ValueError if no list gives the same ids.

    SentencePiece joins the two neighbours that make the best piece, and the leftmost of equally good ones.
    So every cut of a piece into two others is a merge. Their order among themselves has no effect, since
    a piece's characters always reach it by the same cut.
    """
    cuts = _cuts_by_piece(scores)
    _check_ties(cuts, scores)
    # Runs of spaces share a score. With the longest first, the leftmost run grows before another begins.
    pieces = sorted(cuts, key=len, reverse=True)
    pieces.sort(key=scores.__getitem__, reverse=True)
    return [merge for piece in pieces for merge in cuts[piece]]


def _cuts_by_piece(pieces: Mapping[str, float]) -> dict[str, list[str]]:
    return {
        piece: [
            f"{left} {right}"
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
        ]
        for piece in pieces
    }


def _check_ties(cuts: Mapping[str, list[str]], scores: Mapping[str, float]) -> None:
    """A list cannot say "the leftmost", so merges of equal score must not compete for a piece."""
    counts = Counter(scores.values())
    tied = (piece for piece, score in scores.items() if counts[score] > 1 and piece.strip(piece[0]))
    merges = [(piece, *merge.split(" ")) for piece in tied for merge in cuts[piece]]
    by_right = {(scores[piece], right): piece for piece, _, right in merges}
    for piece, left, _ in merges:
        if (rival := by_right.get((scores[piece], left), piece)) != piece:
            raise ValueError(f"the overlapping pieces {rival!r:.40} and {piece!r:.40} have the same score")
