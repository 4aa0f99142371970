"""The output folder: the head, and under `training/` all that a later run needs to go on."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.sources.files import read_json
from trunkline.training.teacher import Sample

FORMAT = 1
_ELSEWHERE = "give another --out"


@dataclass
class TrainingProgress:
    """Stored as ledger.json. A run lasts until its minutes are spent, however often it is interrupted."""

    model: str  # fingerprints
    prompts: str
    format: int = FORMAT
    finished: bool = False
    held_out_is_whole: bool = False
    # Of this run:
    seconds: float = 0
    generating_seconds: float = 0
    training_seconds: float = 0
    fresh_bytes: int = 0  # of samples made since the last round of training
    # Of all runs:
    earlier_seconds: float = 0
    generated_tokens: int = 0
    trained_tokens: int = 0

    def start_next_run(self) -> None:
        self.finished = False
        self.earlier_seconds += self.seconds
        self.seconds = self.generating_seconds = self.training_seconds = 0


class TrainingFolder:
    def __init__(self, path: Path, progress: TrainingProgress) -> None:
        self.path = path
        self.progress = progress
        self._work = path / "training"

    def save_progress(self) -> None:
        self._write_json(self._work / "ledger.json", asdict(self.progress))

    def save_head(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._write_tensors(self.path / "model.safetensors", tensors)
        self._write_json(self.path / "config.json", config)
        # safetensors makes its file readable by the owner alone.
        shutil.copymode(self.path / "config.json", self.path / "model.safetensors")

    def save_state(self, tensors: dict[str, Tensor]) -> None:
        self._write_tensors(self._work / "state.safetensors", tensors)

    def state(self) -> dict[str, Tensor]:
        return _read_tensors(self._work / "state.safetensors")

    def save_held_out(self, samples: Sequence[Sample]) -> None:
        self._write_tensors(self._work / "held-out.safetensors", _concatenate(samples))

    def held_out(self) -> list[Sample]:
        return _split(_read_tensors(self._work / "held-out.safetensors"))

    def add_samples(self, samples: Sequence[Sample], max_bytes: int) -> None:
        """Drops the oldest to make room."""
        shards, size = self._shards(), sum(sample.nbytes for sample in samples)
        number = int(shards[-1].stem.removeprefix("samples-")) + 1 if shards else 0
        while shards and _bytes(shards) + size > max_bytes:
            shards.pop(0).unlink()
        self._write_tensors(self._work / f"samples-{number:08}.safetensors", _concatenate(samples))

    def samples(self) -> list[Sample]:
        """Mapped from their files, so the system can reclaim their memory."""
        return [sample for path in self._shards() for sample in _split(_read_tensors(path))]

    def available_bytes(self) -> int:
        return (shutil.disk_usage(self.path).free + _bytes(self._shards())) // 2

    def _shards(self) -> list[Path]:
        return sorted(self._work.glob(f"samples-{'[0-9]' * 8}.safetensors"))

    def _write_json(self, path: Path, content: dict[str, Any]) -> None:
        with self._replacing(path) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n")

    def _write_tensors(self, path: Path, tensors: dict[str, Tensor]) -> None:
        with self._replacing(path) as partial:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        partial = self._work / "partial"
        try:
            yield partial
            partial.replace(path)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot write {path}: {error}") from None


@contextmanager
def open_folder(path: Path, model: str, prompts: str) -> Iterator[TrainingFolder]:
    """Takes an empty folder, or one of ours for the same model and prompts, and locks it."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(path, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another train-eagle is using {path}") from None
        except OSError as error:
            raise StartupError(f"cannot use {path} as a folder: {error.strerror}") from None
        yield _start_or_continue(path, TrainingProgress(model, prompts))


def _start_or_continue(path: Path, new: TrainingProgress) -> TrainingFolder:
    stored = path / "training" / "ledger.json"
    if not stored.is_file():
        if any(path.iterdir()):
            raise StartupError(f"{path} is not empty, and holds no run to continue: {_ELSEWHERE}")
        stored.parent.mkdir()
        folder = TrainingFolder(path, new)
        folder.save_progress()
        return folder
    content = read_json(stored)
    if content.get("format") != FORMAT or content.keys() != asdict(new).keys():
        raise StartupError(f"{stored} is not in format {FORMAT}, which this version reads: {_ELSEWHERE}")
    progress = TrainingProgress(**content)
    if not progress.generated_tokens:  # nothing depends on them yet
        progress = new
    if progress.model != new.model:
        raise StartupError(f"{path} holds a head for another model: {_ELSEWHERE}")
    if progress.prompts != new.prompts:
        raise StartupError(f"{path} was started with other --prompts: give the same, or another --out")
    return TrainingFolder(path, progress)


def _bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}; delete it to go on without it: {error}") from None


def _concatenate(samples: Sequence[Sample]) -> dict[str, Tensor]:
    columns = dict(zip(Sample._fields, zip(*samples, strict=True), strict=True))
    lengths = torch.tensor([list(map(len, column)) for column in columns.values()])
    return {name: torch.cat(column) for name, column in columns.items()} | {"lengths": lengths}


def _split(tensors: dict[str, Tensor]) -> list[Sample]:
    if not tensors:
        return []
    lengths = zip(Sample._fields, tensors["lengths"].tolist(), strict=True)
    return list(map(Sample, *(torch.split(tensors[name], sizes) for name, sizes in lengths)))
