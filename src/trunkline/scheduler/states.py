"""The scheduler's interface to sequence state: what a sequence needs to run, besides its KV."""

from collections.abc import Iterable

from trunkline.cache.path import Path
from trunkline.plan import MAX_RUNNING, Accepted, Span, StateUse
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.transfers import Transfers


class SequenceStates:
    """This base class serves models that have only KV. `CheckpointedStates` overrides it for the others."""

    max_running = MAX_RUNNING
    interval: int | None = None  # tokens between regular checkpoints

    def __init__(self, transfers: Transfers) -> None:
        self.closing: list[Sequence] = []  # ended, with their last checkpoint still to be taken
        self._transfers = transfers

    def vacancies(self, running: int) -> int:
        """How many more sequences may run."""
        return self.max_running - running

    def needed_checkpoints(self, sequence: Sequence) -> int:
        """How many it must have room for from the start."""
        return 0

    def wanted_checkpoints(self, sequence: Sequence) -> tuple[int, list[int]]:
        """How deep a checkpoint it could start from, and where others are likely to want one."""
        return 0, []

    def open(self, sequence: Sequence, path: Path, resume_by: int) -> None:
        """A sequence is admitted. Asks storage for what memory lacks."""
        self._transfers.plan_loads(sequence, path)

    def close(self, sequence: Sequence) -> None:
        """A sequence stops running, if it was."""

    def reached(self, sequence: Sequence, tokens: int, computed: int = 0) -> int:
        """How many of the leading `tokens`, which have KV, need not run again, not counting `computed`."""
        return tokens

    def defer_close(self, sequence: Sequence) -> bool:
        """Whether an ended sequence stays for one more step, to leave a checkpoint where it got to."""
        return False

    def begin_step(self) -> list[tuple[Sequence, Path, Span]]:
        """The spans that take the `closing` sequences' checkpoints. Each is its sequence's last."""
        return []

    def advance(
        self, sequence: Sequence, start_by: int, most: int
    ) -> tuple[int, int, StateUse | None] | None:
        """The start, end and state of a sequence's next span; None if it has to wait a step."""
        return start_by, sequence.span_end(start_by, most), None

    def advance_by_last_token(self, sequence: Sequence, path: Path, span: Span) -> bool:
        """Moves the frontier, and readies the span's state, if that token is all that there is to do."""
        return path.advance_by_last_token()

    def step_ended(self, sequences: Iterable[Sequence], accepted: dict[int, list[Accepted]]) -> None:
        """`accepted` has the draft tokens that were verified, by index into `sequences`."""
