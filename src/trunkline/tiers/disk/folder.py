"""The disk tier's own folder: private, locked, and written a whole file at a time."""

import fcntl
import os
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.tiers.segments import FORMAT_VERSION

_VERSIONED_NAME = re.compile(r"trunkline-v\d+")
_PAYLOAD_NAME = re.compile(r"([0-9a-f]{64})\.safetensors")
_ERASE_MARK_NAME = re.compile(r"([0-9a-f]{64})\.erase")
_MOST_HEADROOM_BYTES = 2**28
LOCK_PATIENCE_SECONDS = 2.0  # a killed server takes a moment to let go


def private_opener(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, patience_seconds: float) -> bool:
    deadline = time.monotonic() + patience_seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)


class DiskFolder:
    """Lies inside the folder that the user named, which may hold other things.

    The format's version is in its name, where no damage to a file can change it.
    """

    def __init__(self, parent: Path) -> None:
        self.path = Path(os.path.expanduser(parent)).absolute() / f"trunkline-v{FORMAT_VERSION}"
        self.flush_record = self.path / "shared-flushes.txt"
        self._draft = self.path / "payload.partial"
        self._descriptor: int | None = None

    def is_held(self) -> bool:
        """False also if the folder was removed or replaced after we locked it."""
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self.path.stat()
            )
        except OSError:
            return False

    def acquire(self, patience_seconds: float) -> None:
        """Raises StartupError if another server has the folder, and OSError if it is unusable."""
        self.release()
        self._create()
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{self.path} belongs to another account")
            if stat.S_IMODE(status.st_mode) & 0o077:
                os.fchmod(descriptor, 0o700)
            # On the folder itself: that needs no write, leaves no file behind, and dies with the process.
            if not try_lock(descriptor, patience_seconds):
                raise StartupError(
                    f"another Trunkline is using the disk cache in {self.path.parent}: "
                    "stop it, or give this one its own --disk-cache folder"
                )
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def other_versions(self) -> list[Path]:
        siblings = self.path.parent.iterdir()
        return [path for path in siblings if _VERSIONED_NAME.fullmatch(path.name) and path != self.path]

    def usable_bytes(self) -> int:
        """Free space, less some headroom for the index and for the disk's other users."""
        status = os.statvfs(self.path)
        headroom = min(_MOST_HEADROOM_BYTES, status.f_blocks * status.f_frsize // 20)
        return max(0, status.f_bavail * status.f_frsize - headroom)

    def payload_path(self, key: bytes) -> str:
        return f"{self.path}/{key.hex()}.safetensors"

    def payload_sizes(self) -> dict[bytes, int]:
        with os.scandir(self.path) as files:
            return {
                bytes.fromhex(name[1]): file.stat().st_size
                for file in files
                if (name := _PAYLOAD_NAME.fullmatch(file.name)) and file.is_file()
            }

    def write(self, key: bytes, pieces: list[memoryview]) -> None:
        """There is no fsync: a file that a power cut tore fails its checksum, and is a miss."""
        try:
            with open(self._draft, "wb", opener=private_opener) as file:
                file.writelines(pieces)
            os.replace(self._draft, self.payload_path(key))
        except OSError:
            self.remove_draft()
            raise

    def remove(self, key: bytes) -> None:
        Path(self.payload_path(key)).unlink(missing_ok=True)

    def erase_marks(self) -> list[bytes]:
        """The owners whose erase was begun and not finished."""
        names = map(_ERASE_MARK_NAME.fullmatch, os.listdir(self.path))
        return [bytes.fromhex(name[1]) for name in names if name]

    def mark_erase(self, owner: bytes) -> None:
        """With an empty file, which a full disk still takes."""
        os.close(private_opener(self.path / f"{owner.hex()}.erase", os.O_CREAT | os.O_WRONLY))

    def unmark_erase(self, owner: bytes) -> None:
        (self.path / f"{owner.hex()}.erase").unlink(missing_ok=True)

    def remove_draft(self) -> None:
        self._draft.unlink(missing_ok=True)

    def _create(self) -> None:
        parent = self.path.parent
        parent.mkdir(0o700, parents=True, exist_ok=True)
        status = parent.stat()
        # An empty folder of the user's own is ours to close. One like /tmp, even empty, is not.
        is_dedicated = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
        if is_dedicated and not any(parent.iterdir()):
            parent.chmod(0o700)
        self.path.mkdir(0o700, exist_ok=True)
