"""Compares the input with the output before the model loads, to find the lines that are still to do."""

from dataclasses import dataclass

from trunkline.batch.input_file import InputFile, LineError, Place, parse_request
from trunkline.batch.lines import BatchFileError, Line, trimmed
from trunkline.batch.output_file import OutputFile
from trunkline.batch.progress import Progress, Tally
from trunkline.batch.results import line_failure
from trunkline.batch.worklist import Worklist

_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


@dataclass
class Survey:
    model_name: str
    source: InputFile
    output: OutputFile
    worklist: Worklist
    tally: Tally

    def run(self, progress: Progress) -> None:
        """Changes neither file."""
        for line, result in self.output.results():
            if result.model not in (None, self.model_name):
                raise BatchFileError(
                    f"{self.output.path} holds answers of the model {result.model!r}, and this run's is "
                    f"{self.model_name!r}: choose another --output, or if they are the same model, give "
                    f"--served-model-name {result.model!r}. The file was not changed"
                )
            self.worklist.add_earlier(line.number, result, trimmed(line.text or b""))
        first_fault = None
        with progress.stage("Reading", self.source.size, "bytes") as reach:
            for line in self.source.lines():
                self.tally.lines += 1
                try:
                    self._add(line)
                except LineError as error:
                    first_fault = first_fault or f"at line {line.number}, {error}"
                    self.worklist.refuse(line.number, line_failure(line.number, error))
                    self.tally.failed += 1
                reach(line.offset)
        if first_fault and not self.worklist.has_ids():
            raise BatchFileError(
                f"{self.source.path} holds no request: {first_fault}. Each line must be like {_EXAMPLE}"
            )
        if self.worklist.is_output_of_another_batch():
            raise BatchFileError(
                f"{self.output.path} holds another batch's results, none of them for a custom_id in "
                f"{self.source.path}: choose another --output. The file was not changed"
            )

    def _add(self, line: Line) -> None:
        try:
            request = parse_request(line.text)
        except LineError as error:
            if error.custom_id is not None:
                self._is_answered(line, error.custom_id, None)
            raise
        place = Place.of(line, request)
        if self._is_answered(line, request.custom_id, place.digest):
            self.tally.skipped += 1
        else:
            self.worklist.add_place(place)

    def _is_answered(self, line: Line, custom_id: str, digest: str | None) -> bool:
        """Also gives the line its id. `digest` is None for a line that cannot run."""
        if (first := self.worklist.claim_id(custom_id, line.number)) != line.number:
            # The result gets no `custom_id`, or it could be taken for the first line's.
            message = f"custom_id {custom_id!r} is already used by line {first}"
            raise LineError("duplicate_custom_id", message, "custom_id")
        answer = self.worklist.answer_to(custom_id)
        if answer and (digest is None or answer.digest not in (None, digest)):
            raise BatchFileError(
                f"line {line.number} of {self.source.path} has changed since its custom_id {custom_id!r} was "
                f"answered: delete line {answer.number} of {self.output.path} to have it answered again, or "
                "give it a new custom_id, or choose another --output. The file was not changed"
            )
        return answer is not None
