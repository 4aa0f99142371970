"""Each tenant's last shared flush that the disk tier has applied, in a file beside its index."""

from contextlib import suppress
from pathlib import Path

from trunkline.tiers.disk.folder import private_opener


class FlushRecord:
    """Any thread may set one of the `stamps`. Without a `path`, nothing is read or written."""

    def __init__(self, path: Path | None) -> None:
        self.is_read = path is None  # until then, the disk may or may not hold what has been flushed
        self._path = path
        self.stamps: dict[str, int] = {}  # by the key of the tenant's flush notices
        self._written: dict[str, int] = {}

    def read(self) -> bool:
        """False if it cannot be read now. One that is missing or damaged has the disk flushed once more."""
        try:
            lines = map(str.split, self._path.read_text().splitlines()) if self._path else ()
            self._written = {key: int(stamp) for key, stamp in lines}
        except (FileNotFoundError, ValueError):
            pass
        except OSError:
            return False
        for key, stamp in self._written.items():
            self.stamps.setdefault(key, stamp)
        self.is_read = True
        return True

    def write(self) -> None:
        """Whole or not at all. What the disk refuses is tried again at the next call."""
        if not (self._path and self.is_read) or (stamps := dict(self.stamps)) == self._written:
            return
        with suppress(OSError):
            with open(draft := self._path.with_suffix(".partial"), "w", opener=private_opener) as file:
                file.writelines(f"{key} {stamp}\n" for key, stamp in stamps.items())
            draft.replace(self._path)
            self._written = stamps
