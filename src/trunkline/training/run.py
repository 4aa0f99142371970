"""One run of `train-eagle`: generates samples, trains and reports, within the time allowed."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from threading import Event

import torch
import xxhash

from trunkline.engine.fetching import fetch_models
from trunkline.errors import StartupError
from trunkline.runner.machine import available_cores
from trunkline.settings import Settings
from trunkline.sources.opening import open_source
from trunkline.sources.source import ModelSource
from trunkline.text.tokenizer import load_tokenizer
from trunkline.training.export import head_config, head_tensors
from trunkline.training.folder import TrainingFolder, open_folder
from trunkline.training.prompts import Prompt, Prompter, read_prompts, split
from trunkline.training.report import HeldOut, summarize
from trunkline.training.teacher import Sample, Teacher
from trunkline.training.trainer import STEPS, Trainer, batches

_GENERATING_SHARE = 0.5
_HELD_OUT_SHARE = 0.08  # at most
_HELD_OUT_PROMPTS = 48
_SAVE_SECONDS = 30
_EXIT_SECONDS = 1.5  # for the interpreter's start and end
_SHARD_BYTES = 256 * 2**20
_TOO_SHORT = "the time ran out before anything could be learned: raise --minutes"


@dataclass(frozen=True)
class TrainingJob:
    settings: Settings
    out: Path
    seconds: float
    prompts: Path | None
    data_bytes: int
    started: float  # by time.monotonic
    stop: Event  # asks for a pause
    show: Callable[[float, str], None]  # called with the seconds spent and the current activity


@dataclass(frozen=True)
class TrainingOutcome:
    """Counts are of all runs in the folder."""

    minutes: float
    generated_tokens: int
    trained_tokens: int
    draft_vocab_size: int
    held_out: HeldOut


def train(job: TrainingJob) -> TrainingOutcome | None:
    """None if it was paused."""
    prompts = read_prompts(job.prompts) if job.prompts else None
    model = open_source(job.settings.model, job.settings.tokenizer)
    load_tokenizer(model, required=True)  # so that a model without one is refused before it is downloaded
    fetch_models(job.settings, model)
    identity = model.fingerprint({}).hex(), xxhash.xxh3_128_hexdigest(json.dumps(prompts).encode())
    with open_folder(job.out, *identity) as folder:
        return _TrainingRun(job, folder, model, prompts).finish()


class _TrainingRun:
    def __init__(
        self, job: TrainingJob, folder: TrainingFolder, model: ModelSource, prompts: list[Prompt] | None
    ) -> None:
        self._job = job
        self._folder = folder
        self._prompts = prompts
        self._teacher = Teacher(job.settings, model)
        self._prompter = Prompter(model, self._teacher.info.max_model_len)
        self._prompter.check(prompts or [])
        self._data_bytes = min(job.data_bytes, folder.available_bytes())
        self._progress = folder.progress
        if self._progress.finished:
            self._progress.start_next_run()
        self._origin = job.started - self._progress.seconds
        self._random = Random(f"{self._progress.generated_tokens} {self._progress.trained_tokens}")
        self._trainer: Trainer | None = None
        self._held_out = folder.held_out()
        self._closing_seconds = 0.0
        self._lap_start = 0.0

    def finish(self) -> TrainingOutcome | None:
        is_new = not self._progress.seconds
        if not self._held_out or (is_new and not self._progress.held_out_is_whole):
            self._generate_held_out()
        # There is one round, unless the time allows for more samples than --data-size holds.
        while not self._paused:
            self._generate()
            if not self._paused:
                trainer = self._train()
                if self._left <= 0:
                    return self._close(trainer)
        return None

    @property
    def _paused(self) -> bool:
        return self._job.stop.is_set()

    @property
    def _spent(self) -> float:
        return time.monotonic() - self._origin

    @property
    def _left(self) -> float:
        return self._job.seconds - _EXIT_SECONDS - self._closing_seconds - self._spent

    @property
    def _generating_left(self) -> float:
        """Generating and training divide between them whatever time other work leaves."""
        generating, training = self._progress.generating_seconds, self._progress.training_seconds
        return min(_GENERATING_SHARE * (generating + training + self._left) - generating, self._left)

    @property
    def _training_left(self) -> float:
        return self._left - max(self._generating_left, 0)

    @property
    def _round_is_over(self) -> bool:
        """Whether training has had its share of the time so far, and more is to be generated."""
        generating, training = self._progress.generating_seconds, self._progress.training_seconds
        return self._generating_left > 0 and generating <= _GENERATING_SHARE * (generating + training)

    def _samples(
        self, random: Random, should_stop: Callable[[], bool], *, held_out: bool
    ) -> Iterator[Sample]:
        torch.set_num_threads(1)  # the kernels have their own
        if self._prompts:
            prompts = split(self._prompts)[held_out]
            conversations = self._prompter.from_prompts(prompts, random, held_out=held_out)
        else:
            conversations = self._prompter.self_written(random, held_out=held_out)
        if held_out:
            conversations = islice(conversations, _HELD_OUT_PROMPTS)
        return self._teacher.generate(conversations, self._prompter.stop_tokens, random, should_stop)

    def _generate_held_out(self) -> None:
        end, is_cut = self._spent + _HELD_OUT_SHARE * self._left, False

        def should_stop() -> bool:
            nonlocal is_cut
            self._show("Answering held-out prompts")
            is_cut = self._paused or self._left <= 0 or (self._spent > end and self._teacher.has_samples)
            return is_cut

        self._held_out = list(self._samples(Random(0), should_stop, held_out=True))
        if self._held_out and not self._paused:
            self._folder.save_held_out(self._held_out)
            self._progress.held_out_is_whole = not is_cut

    def _generate(self) -> None:
        progress, pending = self._progress, list[Sample]()
        saved = self._lap_start = self._spent

        def should_stop() -> bool:
            progress.generating_seconds += self._lap()
            self._show(f"Generating: {progress.generated_tokens:,} tokens")
            return self._paused or progress.fresh_bytes >= self._data_bytes or self._generating_left <= 0

        for sample in self._samples(self._random, should_stop, held_out=False):
            pending.append(sample)
            progress.generated_tokens += len(sample.hidden)
            progress.fresh_bytes += sample.nbytes
            is_large = sum(each.nbytes for each in pending) >= min(_SHARD_BYTES, self._data_bytes // 8)
            if is_large or self._spent > saved + _SAVE_SECONDS:
                self._save_samples(pending)
                saved = self._spent
        self._save_samples(pending)

    def _train(self) -> Trainer:
        progress, samples = self._progress, self._folder.samples()
        if not samples or not self._held_out:
            raise StartupError(_TOO_SHORT)
        torch.set_num_threads(self._job.settings.threads or available_cores())
        self._show("Preparing to train")
        trainer = self._trainer = self._trainer or Trainer(self._teacher, samples, self._folder.state())
        # Measuring costs about half as much for each token as training, and saving a few updates.
        closing_tokens = sum(len(each.hidden) for each in self._held_out) / 2 + 3 * trainer.batch_tokens
        began = saved = self._lap_start = self._spent
        for updates, batch in enumerate(batches(samples, trainer.batch_tokens, self._random), 1):
            if self._paused or (remaining := self._training_left) <= 0 or self._round_is_over:
                break
            tokens, accuracy = trainer.update(batch, remaining / (progress.training_seconds + remaining))
            progress.training_seconds += self._lap()
            progress.trained_tokens += tokens
            self._closing_seconds = (self._spent - began) / updates / trainer.batch_tokens * closing_tokens
            self._show(f"Training: {progress.trained_tokens:,} tokens, {accuracy:.0%} right")
            if self._spent > saved + _SAVE_SECONDS:
                self._save_state(trainer)
                saved = self._spent
        if not self._paused:
            progress.fresh_bytes = 0
        self._save_state(trainer)
        return trainer

    def _close(self, trainer: Trainer) -> TrainingOutcome:
        progress, config = self._progress, self._teacher.model.config
        if not progress.trained_tokens:
            raise StartupError(_TOO_SHORT)
        self._show("Measuring on held-out prompts")
        shape = head_config(trainer, config, self._teacher.aux_layers)
        self._folder.save_head(shape, head_tensors(trainer, config))
        report = summarize(trainer.accepted_tokens(self._held_out), STEPS)
        progress.finished = True
        self._save_progress()
        minutes = (progress.earlier_seconds + progress.seconds) / 60
        generated, trained = progress.generated_tokens, progress.trained_tokens
        return TrainingOutcome(minutes, generated, trained, len(trainer.vocabulary), report)

    def _lap(self) -> float:
        start, self._lap_start = self._lap_start, self._spent
        return self._lap_start - start

    def _save_samples(self, pending: list[Sample]) -> None:
        self._save_progress()  # first, so that no sample lies in a folder that counts as unused
        if pending:
            self._folder.add_samples(pending, self._data_bytes)
        pending.clear()

    def _save_state(self, trainer: Trainer) -> None:
        self._folder.save_state(trainer.state())
        self._save_progress()

    def _save_progress(self) -> None:
        self._progress.seconds = self._spent
        self._folder.save_progress()

    def _show(self, activity: str) -> None:
        self._job.show(self._spent, activity)
