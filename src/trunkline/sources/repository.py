"""A model's files by name, in a folder or on the hub, for a reader that wants only some of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trunkline.errors import StartupError
from trunkline.sources import hub
from trunkline.sources.opening import split_hub_name


@dataclass(frozen=True)
class Repository:
    model: str
    names: list[str]
    unreachable: StartupError | None = None  # why `names` are only the files that were downloaded before

    @classmethod
    def open(cls, model: str) -> Self:
        if (folder := Path(model).expanduser()).is_dir():
            files = [*folder.glob("*"), *folder.glob("*/*")]
            return cls(model, [path.relative_to(folder).as_posix() for path in files if path.is_file()])
        repository, _ = split_hub_name(model)
        try:
            return cls(repository, hub.list_files(repository, None))
        except StartupError as error:
            if not (names := hub.downloaded_files(repository, None)):
                raise
            return cls(repository, names, error)

    def fetch(self, names: list[str]) -> Path:
        """Returns the folder that holds them."""
        if (folder := Path(self.model).expanduser()).is_dir():
            return folder
        return hub.download_files(self.model, None, names, offline=self.unreachable is not None)
