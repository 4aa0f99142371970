"""What the engine needs of whatever runs its steps."""

from collections.abc import Sequence
from typing import Protocol

from trunkline.plan import Span, StepResult


class Pending(Protocol):
    def ready(self) -> bool: ...

    def result(self) -> StepResult: ...


class Launcher(Protocol):
    on_cpu: bool  # if so, it competes for cores with the tiers' threads
    lookahead: int  # steps that may be launched while an earlier one runs

    def launch(self, spans: Sequence[Span]) -> Pending: ...

    def finish_deferred_writes(self) -> None:
        """Writes the KV that a drafter has put off, before a tier reads or overwrites those slots."""
