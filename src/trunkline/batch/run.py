"""One run of a batch, from its files to its exit status."""

import logging
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import FrameType

from trunkline.batch.feeder import Feeder
from trunkline.batch.input_file import InputFile, open_input
from trunkline.batch.lines import BatchFileError
from trunkline.batch.ordering import tokenize_all, turns
from trunkline.batch.output_file import OutputFile
from trunkline.batch.progress import Progress, Tally
from trunkline.batch.survey import Survey
from trunkline.batch.worklist import Worklist, open_worklist
from trunkline.engine.client import EngineClient
from trunkline.frontend.startup import Frontend, start_frontend
from trunkline.settings import Settings

logger = logging.getLogger(__name__)

SOME_LINES_FAILED = 3  # 1 is for an error that stops the run, and 2 for one in the command line
_SIGNALLED = 128  # plus the signal's number, as a shell gives


class _Interruption:
    """SIGINT and SIGTERM raise `KeyboardInterrupt`, but the first is only noted while `is_deferred`."""

    def __init__(self) -> None:
        self.number = 0
        self.is_deferred = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        can_wait, self.number = self.is_deferred and not self.number, number
        if not can_wait:
            raise KeyboardInterrupt


def run_batch(settings: Settings, input_path: Path, output_path: Path) -> int:
    """Returns the exit status. Raises `TrunklineError` if the run cannot start or go on."""
    interruption, tally = _Interruption(), Tally()
    with suppress(KeyboardInterrupt), open_input(input_path) as source:
        if output_path.exists() and output_path.samefile(input_path):
            raise BatchFileError(f"--input and --output are the same file, {output_path}")
        with closing(OutputFile(output_path)) as output, open_worklist() as worklist:
            _Run(settings, source, output, worklist, tally, interruption).run()
    if interruption.number:
        logger.warning(
            "stopped by %s: the same command goes on from here", signal.Signals(interruption.number).name
        )
        return _SIGNALLED + interruption.number
    return SOME_LINES_FAILED if tally.failed else 0


class _Run:
    def __init__(
        self,
        settings: Settings,
        source: InputFile,
        output: OutputFile,
        worklist: Worklist,
        tally: Tally,
        interruption: _Interruption,
    ) -> None:
        self._settings = settings
        self._source = source
        self._output = output
        self._worklist = worklist
        self._tally = tally
        self._interruption = interruption
        self._progress = Progress(shows_bar=sys.stderr.isatty() and settings.log_format == "text")

    def run(self) -> None:
        tally = self._tally
        with closing(EngineClient()) as engine:  # it imports torch while the files are read
            survey = Survey(self._settings.model_name, self._source, self._output, self._worklist, tally)
            survey.run(self._progress)
            if frontend := start_frontend(self._settings, engine) if tally.left else None:
                tokenize_all(frontend, self._source, self._worklist, tally, self._progress)
            self._output.repair(without=self._worklist.stale_failures())
            try:
                for result in self._worklist.unwritten_refusals():
                    self._output.append(result)
                if frontend:
                    self._answer(frontend)
                self._output.sync()
            finally:
                tally.log()

    def _answer(self, frontend: Frontend) -> None:
        feeder = Feeder(frontend, self._source, self._output, self._worklist, self._tally)
        total = self._tally.left
        self._interruption.is_deferred = True  # so that no report is half read, and no whole reply is lost
        with self._progress.stage("Answering", total, "lines") as reach:
            for _ in feeder.run(turns(self._worklist.sorted_prompts())):
                reach(total - self._tally.left)
                if self._interruption.number:
                    return
