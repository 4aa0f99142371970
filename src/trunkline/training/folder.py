"""The output folder: the head, and under `training/` all that a later run needs to go on."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
class Ledger:
    """A run lasts until its minutes are spent, however often it is interrupted."""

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


class TrainingFolder:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        self.path = path
        self.ledger = ledger
        self._work = path / "training"

    def save_ledger(self) -> None:
        self._write_json(self._work / "ledger.json", asdict(self.ledger))

    def save_head(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._write_tensors(self.path / "model.safetensors", tensors)
        self._write_json(self.path / "config.json", config)
        shutil.copymode(self.path / "config.json", self.path / "model.safetensors")  # it is made private

    def save_state(self, tensors: dict[str, Tensor]) -> None:
        self._write_tensors(self._work / "state.safetensors", tensors)

    def state(self) -> dict[str, Tensor]:
        return _read_tensors(self._work / "state.safetensors")

    def save_held_out(self, samples: Sequence[Sample]) -> None:
        self._write_tensors(self._work / "held-out.safetensors", _joined(samples))

    def held_out(self) -> list[Sample]:
        return _parted(_read_tensors(self._work / "held-out.safetensors"))

    def add_samples(self, samples: Sequence[Sample], most_bytes: int) -> None:
        """Drops the oldest to make room."""
        shards, size = self._shards(), sum(sample.nbytes for sample in samples)
        number = int(shards[-1].stem.removeprefix("samples-")) + 1 if shards else 0
        while shards and _bytes(shards) + size > most_bytes:
            shards.pop(0).unlink()
        self._write_tensors(self._work / f"samples-{number:08}.safetensors", _joined(samples))

    def samples(self) -> list[Sample]:
        """Mapped from their files, so they take only memory that is spare."""
        return [sample for path in self._shards() for sample in _parted(_read_tensors(path))]

    def room_bytes(self) -> int:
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
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise StartupError(f"cannot use {path} as a folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another train-eagle is using {path}") from None
        yield _claim(path, Ledger(model, prompts))
    finally:
        os.close(lock)


def _claim(path: Path, new: Ledger) -> TrainingFolder:
    stored = path / "training" / "ledger.json"
    if not stored.is_file():
        if any(path.iterdir()):
            raise StartupError(f"{path} is not empty, and holds no run to continue: {_ELSEWHERE}")
        stored.parent.mkdir()
        folder = TrainingFolder(path, new)
        folder.save_ledger()
        return folder
    content = read_json(stored)
    if content.get("format") != FORMAT or content.keys() != asdict(new).keys():
        raise StartupError(f"{stored} is not in format {FORMAT}, which this version reads: {_ELSEWHERE}")
    ledger = Ledger(**content)
    if not ledger.generated_tokens:  # nothing depends on them yet
        ledger = new
    if ledger.model != new.model:
        raise StartupError(f"{path} holds a head for another model: {_ELSEWHERE}")
    if ledger.prompts != new.prompts:
        raise StartupError(f"{path} was started with other --prompts: give the same, or another --out")
    return TrainingFolder(path, ledger)


def _bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}; delete it to go on without it: {error}") from None


def _joined(samples: Sequence[Sample]) -> dict[str, Tensor]:
    columns = dict(zip(Sample._fields, zip(*samples, strict=True), strict=True))
    lengths = torch.tensor([list(map(len, column)) for column in columns.values()])
    return {name: torch.cat(column) for name, column in columns.items()} | {"lengths": lengths}


def _parted(tensors: dict[str, Tensor]) -> list[Sample]:
    if not tensors:
        return []
    lengths = zip(Sample._fields, tensors["lengths"].tolist(), strict=True)
    return list(map(Sample, *(torch.split(tensors[name], sizes) for name, sizes in lengths)))
