"""Writes plots to files. matplotlib is the `plot` extra, so it is imported only when one is asked for."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.errors import StartupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_image(path: Path, flag: str = "--plot") -> None:
    """Refuses, before a long run, a plot that could not be made after it."""
    if find_spec("matplotlib") is None:
        raise StartupError(f"{flag} needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartupError(f"{flag} takes an image's name, ending in .png, .svg or .pdf, not {path}")
    if not path.parent.is_dir():
        raise StartupError(f"{flag}: the folder {path.parent} does not exist")


def save_image(figure: "Figure", path: Path) -> None:
    from PIL import Image  # comes with matplotlib

    try:
        figure.savefig(path)
        if path.suffix.lower() == ".png":  # a plot has few colours, and a palette halves the file
            Image.open(path).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
