"""An EAGLE-3 head in training, and its drafts along recorded text."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from trunkline.sources.shapes import Heads
from trunkline.training.basis import normalize
from trunkline.training.products import DifferentiableLinear
from trunkline.training.teacher import Sample, Teacher

# Most frequencies then barely turn, which leaves them free to match tokens at any distance.
ROPE_THETA = 1e8


class HeadShape(NamedTuple):
    hidden: int
    inner: int
    heads: Heads


class TrainingRows(NamedTuple):
    """Samples end to end, with a row for every token but each one's first and last."""

    tokens: Tensor
    features: Tensor  # of the token before
    positions: Tensor
    next_tokens: Tensor
    lengths: list[int]  # of each sample
    drafting: Tensor  # the rows of replies, where drafts start
    hidden: Tensor  # the model's final state, for each of those

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device) -> "TrainingRows":
        lengths = [len(sample.tokens) - 2 for sample in samples]
        ends = zip(accumulate(lengths), samples, strict=True)
        return cls(
            torch.cat([sample.tokens[1:-1] for sample in samples]).to(device),
            torch.cat([sample.features[:-1] for sample in samples]).to(device).float(),
            torch.cat([torch.arange(length) for length in lengths]).to(device),
            torch.cat([sample.tokens[2:] for sample in samples]).to(device),
            lengths,
            torch.cat([torch.arange(end + 1 - len(sample.hidden), end) for end, sample in ends]).to(device),
            torch.cat([sample.hidden[1:] for sample in samples]).to(device).float(),
        )


class TrainableHead:
    """Holds `weights` as they are now. Make another after changing them."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        heads: Heads,
        teacher: Teacher,
        whiteners: Sequence[DifferentiableLinear],
    ) -> None:
        self._heads = heads
        self._frequencies = (1 / ROPE_THETA ** (torch.arange(0, heads.dim, 2) / heads.dim)).to(teacher.device)
        whiten_features, self._whiten_embeddings = whiteners
        self._embed = teacher.embed
        linear = partial(DifferentiableLinear, teacher.kernels)
        self._fc = linear(whiten_features(weights["fc"]))
        self._query = linear(weights["query"])
        self._key_value = linear(torch.cat([weights["key"], weights["value"]]))
        self._attended, self._gate, self._up, self._down, self._output = (
            linear(weights[name]) for name in ("attended", "gate", "up", "down", "output")
        )

    def draft(self, rows: TrainingRows, steps: int, choose: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """How many tokens are right in the draft that starts at each of `rows.drafting`.

        `choose` is given the output states of one step and their indices in `rows.drafting`, and returns
        tokens. As under verification, a draft goes on only while it matches the text.
        """
        embedded = self._whiten_embeddings(normalize(self._embed(rows.tokens)))
        state = self._fc(rows.features)
        inputs = torch.cat([embedded, normalize(state)], dim=1)
        known = self._keys_and_values(inputs, rows.positions)
        starts = rows.drafting
        state, inputs = state.index_select(0, starts), inputs.index_select(0, starts)
        drafted: list[Tensor] = []  # each later step's keys and values, which only their own draft sees
        alive = torch.arange(len(starts), device=starts.device)
        right = torch.zeros_like(alive)
        # The token after a sample's last row has no row, so no draft can go on from there.
        has_next = torch.cat([rows.positions[1:] > 0, starts.new_zeros(1, dtype=torch.bool)])
        for step in range(steps):
            at = starts[alive] + step
            if step:
                inputs = torch.cat([embedded[at], normalize(state)], dim=1)
                drafted.append(self._keys_and_values(inputs, rows.positions[at]))
            queries = self._rotate(self._query(inputs), rows.positions[at])
            state = state + self._attended(self._attend(queries, known, drafted, starts[alive], rows))
            normed = normalize(state)
            state = state + self._down(silu(self._gate(normed)) * self._up(normed))
            matches = choose(self._output(normalize(state)), alive + step) == rows.next_tokens[at]
            right[alive] += matches
            (kept,) = (matches & has_next[at]).nonzero(as_tuple=True)
            if not len(kept):
                break
            alive, state = alive[kept], state.index_select(0, kept)
            drafted = [earlier.index_select(0, kept) for earlier in drafted]
        return right

    def _keys_and_values(self, inputs: Tensor, positions: Tensor) -> Tensor:
        keys, values = self._key_value(inputs).chunk(2, dim=1)
        values = values.view(len(values), -1, self._heads.dim)
        return torch.cat([self._rotate(keys, positions), values], dim=1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = x.view(len(x), -1, self._heads.dim).chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    def _attend(
        self, queries: Tensor, known: Tensor, drafted: list[Tensor], starts: Tensor, rows: TrainingRows
    ) -> Tensor:
        """Each query sees the known rows up to its draft's start, and its own draft's rows."""
        ends = torch.tensor([0, *accumulate(rows.lengths)], device=starts.device)
        counts = torch.searchsorted(starts, ends).diff().tolist()
        by_draft = (torch.split(part, counts) for part in (queries, rows.positions[starts], *drafted))
        outputs = []
        for context, asking, last, *own in zip(torch.split(known, rows.lengths), *by_draft, strict=True):
            if not len(asking):
                continue
            sees = torch.arange(len(context), device=last.device) <= last[:, None]
            itself = torch.eye(len(asking), dtype=torch.bool, device=last.device)
            keys, values = torch.cat([context, *own]).transpose(0, 1)[None].chunk(2, dim=1)
            mask = torch.cat([sees, *[itself] * len(own)], dim=1)
            found = scaled_dot_product_attention(asking.transpose(0, 1)[None], keys, values, mask)
            outputs.append(found[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)
