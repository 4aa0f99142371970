"""Puts the programs that this machine lacks into the virtual environment, without root.

    .venv/bin/python scripts/fetch_programs.py redis-server chromium

A program that cannot be had is reported, and is no error: whatever needs it says so in its turn.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from xml.sax.saxutils import escape

_COMMANDS = Path(sysconfig.get_path("scripts"))
_PROGRAMS = Path(sys.prefix, "programs")
_FETCH_SECONDS = 900
_TRIAL_SECONDS = 120
_FONTS = "fonts-dejavu-core"  # without any font, a page's text has no size
# Ubuntu 24.04 and Debian 13 renamed some of these, and there the new name comes first.
_PLAYWRIGHT_LIBRARIES = """
    libasound2t64 | libasound2, libatk-bridge2.0-0t64 | libatk-bridge2.0-0, libcups2t64 | libcups2,
    libdbus-1-3, libdrm2, libexpat1, libgbm1, libnss3, libpango-1.0-0, libcairo2, libudev1, libxcomposite1,
    libxdamage1, libxfixes3, libxkbcommon0, libxrandr2
"""
# apt with its state in a folder of ours. It is told that nothing is installed, so it fetches every library.
_APT_CONFIG = """
Dir::State "{folder}";
Dir::State::lists "{folder}/lists";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}";
Debug::NoLocking "true";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


class Source(NamedTuple):
    name: str
    fetch: Callable[[Path], Path]  # into an empty folder; gives the program's path


def main(names: list[str]) -> None:
    if sys.prefix == sys.base_prefix or not names or set(names) - _SOURCES.keys():
        sys.exit(f"usage: .venv/bin/python {sys.argv[0]} {' | '.join(_SOURCES)} ...")
    for name in names:
        if not provide(name, _SOURCES[name]):
            print(f"Could not fetch {name}. Install it with this system's package manager.", file=sys.stderr)


def provide(name: str, sources: list[Source]) -> bool:
    command, folder = _COMMANDS / name, _PROGRAMS / name
    if _works(name, command):
        return True
    command.unlink(missing_ok=True)
    if _works(name, shutil.which(name)):
        return True
    for source in sources:
        print(f"Fetching {name} from {source.name} into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            launcher = _write_launcher(folder, source.fetch(folder))
            _try_out(name, launcher)
        except (OSError, subprocess.SubprocessError) as error:
            print(f"  That failed: {_reason(error)}", file=sys.stderr)
        else:
            launcher.replace(command)
            return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _works(name: str, path: str | Path | None) -> bool:
    try:
        _try_out(name, path or name)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def _try_out(name: str, path: str | Path) -> None:
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        page = ["--headless", "--no-sandbox", f"--user-data-dir={profile}", "--dump-dom", "data:,text"]
        _run(path, *(page if name == "chromium" else ["--version"]), timeout=_TRIAL_SECONDS)


def _redis_from_apt(folder: Path) -> Path:
    _unpack_packages("redis-server", folder)
    return _find(folder, "usr/bin/redis-server")


def _redis_from_conda(folder: Path) -> Path:
    conda = shutil.which("micromamba") or shutil.which("mamba") or "conda"
    place: list[str | Path] = [
        "--prefix",
        folder / "conda",
        "--override-channels",
        "--channel",
        "conda-forge",
    ]
    _run(conda, "create", "--yes", *place, "redis-server")
    return _find(folder, "conda/bin/redis-server")


def _chromium_from_apt(folder: Path) -> Path:
    _unpack_packages(f"chromium-headless-shell, {_FONTS}", folder)
    return _find(folder, "usr/lib/chromium/chromium-headless-shell")


def _chromium_from_playwright(folder: Path) -> Path:
    place = os.environ | {"PLAYWRIGHT_BROWSERS_PATH": str(folder)}
    _run(sys.executable, "-m", "playwright", "install", "--only-shell", "chromium", environment=place)
    if shutil.which("apt-get"):  # Ubuntu, whose own Chromium is a snap
        _unpack_packages(f"{' '.join(_PLAYWRIGHT_LIBRARIES.split())}, {_FONTS}", folder)
    return _find(folder, "chromium_headless_shell-*/*/*headless[-_]shell")


def _unpack_packages(dependencies: str, folder: Path) -> None:
    """With all that they depend on but the C library, which must match the system's loader."""
    with TemporaryDirectory(dir=folder) as temporary:
        state = Path(temporary)
        for part in ("lists", "archives"):
            (state / part / "partial").mkdir(parents=True)
        (state / "status").touch()
        (state / "apt.conf").write_text(_APT_CONFIG.format(folder=state))
        apt = ["apt-get", "--config-file", str(state / "apt.conf"), "--yes"]
        _run(*apt, "update", check=False)  # some other repository may be the one that fails
        _run(*apt, "satisfy", "--download-only", "--no-install-recommends", dependencies)
        for package in sorted(state.glob("archives/*.deb")):
            if not package.name.startswith("libc6_"):
                _run("dpkg-deb", "--extract", package, folder)


def _write_launcher(folder: Path, program: Path) -> Path:
    """A script that runs the program with the libraries and fonts that came with it."""
    environment = {}
    libraries = [*folder.glob("lib/*-linux-*"), *folder.glob("usr/lib/*-linux-*")]
    if libraries:
        libraries += folder.glob("usr/lib/*-linux-*/pulseaudio")
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
    if (fonts := folder / "usr/share/fonts").exists():
        places = f"<dir>{escape(str(fonts))}</dir><cachedir>{escape(str(folder / 'font-cache'))}</cachedir>"
        (folder / "fonts.conf").write_text(f"<fontconfig>{places}</fontconfig>\n")
        environment["FONTCONFIG_FILE"] = str(folder / "fonts.conf")
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
    launcher = folder / "launcher"
    launcher.write_text(f'#!/bin/sh\n{exports}exec {shlex.quote(str(program))} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def _find(folder: Path, pattern: str) -> Path:
    for path in folder.glob(pattern):
        return path
    raise FileNotFoundError(f"the download has no {pattern}")


def _run(
    *command: str | Path,
    environment: dict[str, str] | None = None,
    timeout: float = _FETCH_SECONDS,
    check: bool = True,
) -> None:
    subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=environment,
        timeout=timeout,
        check=check,
    )


def _reason(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError) and error.output.strip():
        return "\n    ".join(error.output.strip().splitlines()[-5:])
    return str(error)


_SOURCES = {
    "redis-server": [Source("apt", _redis_from_apt), Source("conda-forge", _redis_from_conda)],
    "chromium": [Source("apt", _chromium_from_apt), Source("Playwright", _chromium_from_playwright)],
}

if __name__ == "__main__":
    main(sys.argv[1:])
