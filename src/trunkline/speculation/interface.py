"""A draft, and the base of every drafter. Only `grow` has to be written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trunkline.models.caches import PoolShape
from trunkline.plan import DraftSlots, Span
from trunkline.runner.runner import Trace


@dataclass(slots=True, eq=False)
class DraftToken:
    token: int
    parent: "DraftToken | None"
    confidence: float = 1.0  # the drafter's own, from 0 to 1, that it follows its parent
    chance: float = 1.0  # that it is accepted, with all before it, as learned from confidences
    slot: int | None = None  # one of the draft's slots, if it is to be verified
    sample: int | None = None  # the index of the step's sample for the position after it
    mask: bytes | None = None  # for that sample
    memo: Any = None  # the drafter's own
    children: list["DraftToken"] = field(default_factory=list)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = self.parent.depth + 1 if self.parent else 0

    def lineage(self) -> list["DraftToken"]:
        """From below the root down to this one."""
        return [*self.parent.lineage(), self] if self.parent else []


class Draft:
    """A tree of draft tokens. Its root is the span's own token, which is certain."""

    def __init__(self, span: Span, draft_slots: DraftSlots) -> None:
        self.span = span
        self.slots, self.uniforms = draft_slots.slots, draft_slots.uniforms
        self.earlier_outputs = draft_slots.earlier_outputs
        self.root = DraftToken(span.tokens[0], None)
        self.nodes: list[DraftToken] = []  # parents before their children
        self.frontier = [self.root]  # what a drafter would continue, likeliest first; empty if it cannot

    def add(self, parent: DraftToken, token: int, confidence: float) -> DraftToken:
        node = DraftToken(token, parent, confidence)
        parent.children.append(node)
        self.nodes.append(node)
        return node


class Drafter:
    """Whatever it keeps for a token lies in that token's slot, so it follows pins, sharing and every tier."""

    pool_shapes: tuple[PoolShape, ...] = ()
    aux_layers: tuple[int, ...] = ()  # the model's layers whose inputs it reads

    def bind(self, pools: Sequence[Tensor]) -> None:
        """Receives a pool for each of `pool_shapes`."""

    def before_step(self, spans: Sequence[Span], is_crowded: bool) -> None:
        """Called with every step as planned. If the server `is_crowded`, work that can wait should."""

    def grow(self, drafts: Sequence[Draft]) -> None:
        """Adds a level of tokens below each draft's frontier. It may write to the drafts' slots."""
        raise NotImplementedError

    def after_step(self, spans: Sequence[Span], trace: Trace) -> None:
        """Called with every step as run, drafts included. The next step may reuse and change `spans`."""

    def finish_deferred_writes(self) -> None:
        """Writes any KV that it has put off computing."""
