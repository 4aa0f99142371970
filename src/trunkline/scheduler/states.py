"""What a sequence needs, besides its rows, in order to run from some position."""

from collections.abc import Iterable

from trunkline.cache.path import Path
from trunkline.plan import MAX_RUNNING, Accepted, Span, StateUse
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.transfers import Transfers


class NoSequenceStates:
    """Nothing, where rows are all of a model's state. `SequenceStates` is for the other models."""

    places = MAX_RUNNING  # for running sequences
    interval: int | None = None  # tokens between regular checkpoints

    def __init__(self, transfers: Transfers) -> None:
        self.closing: list[Sequence] = []  # ended, with their last checkpoint still to be taken
        self._transfers = transfers

    def free_places(self, running: int) -> int:
        return self.places - running

    def wanted_checkpoints(self, sequence: Sequence) -> tuple[int, list[int]]:
        """How deep a checkpoint it could start from, and where others are likely to want one."""
        return 0, []

    def open(self, sequence: Sequence, path: Path, resume_by: int) -> None:
        """A sequence is admitted. Asks storage for what memory lacks."""
        self._transfers.want(sequence, path)

    def close(self, sequence: Sequence) -> None:
        """A sequence gives up its place, if it had one."""

    def reached(self, sequence: Sequence, tokens: int, computed: int = 0) -> int:
        """How many of the leading `tokens` that have rows need not run again, besides those `computed`."""
        return tokens

    def linger(self, sequence: Sequence) -> bool:
        """Whether an ended sequence stays for one more step, to leave a checkpoint where it got to."""
        return False

    def begin_step(self) -> list[tuple[Sequence, Path, Span]]:
        """The spans that take lingering sequences' checkpoints. Each is its sequence's last."""
        return []

    def advance(
        self, sequence: Sequence, start_by: int, most: int
    ) -> tuple[int, int, StateUse | None] | None:
        """The start, end and state of a sequence's next span; None if it has to wait a step."""
        return start_by, sequence.span_end(start_by, most), None

    def advance_by_last_token(self, sequence: Sequence, path: Path, span: Span) -> bool:
        """Moves the frontier, and readies the span's state, if that token is all that there is to do."""
        return path.advance_by_last_token()

    def ran(self, sequences: Iterable[Sequence], accepted: dict[int, list[Accepted]]) -> None:
        """These sequences' spans are done. Some, by index, ran on through spare slots."""
