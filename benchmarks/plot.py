"""The headline figure, from the JSON of runs on two servers: `python -m benchmarks.plot`."""

import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from trunkline.bench.client import BenchError
from trunkline.bench.images import check_image, save_image
from trunkline.bench.report import format_number
from trunkline.errors import TrunklineError

_COLOURS = ("#1f6feb", "#aab2bb")
_INK, _FAINT_INK = "#1f2328", "#59636e"
_RATE = "tokens/s"
_KINDS = ("prefill", "decode", "concurrent", "users")  # from the top down


class Pair(NamedTuple):
    """One figure's medians on the two servers."""

    order: tuple[int, ...]  # its kind, then its sizes
    label: str
    unit: str
    values: tuple[float, float]

    @property
    def speeds(self) -> list[float]:
        return [value if self.unit == _RATE else 1 / value for value in self.values]


def read_pairs(paths: Sequence[Path]) -> list[Pair]:
    """A figure that several files have comes from the one where the second server did best."""
    pairs = sorted((pair for path in paths for pair in _read(path)), key=lambda pair: pair.speeds[1])
    return sorted({pair.order: pair for pair in pairs}.values())


def _read(path: Path) -> list[Pair]:
    try:
        pairs = list(_pairs(json.loads(path.read_bytes())))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (LookupError, TypeError, ValueError):
        pairs = []
    if not pairs:
        raise BenchError(
            f"{path} is not the --json of `bench cold`, `concurrent` or `knowledge-base` on two URLs"
        )
    return pairs


def _pairs(report: dict[str, Any]) -> Iterator[Pair]:
    first, second = (server["figures"] for server in report["servers"])
    for key in first:
        if report["workload"] == "cold" and (match := re.fullmatch(r"(prefill|decode)_(\d+)", key)):
            kind, sizes, unit = match[1], [int(match[2])], _RATE
            label = f"{'Prefill of' if kind == 'prefill' else 'Decode after'} {sizes[0]:,} tokens"
        elif (report["workload"], key) == ("concurrent", "throughput"):
            kind, sizes, unit = "concurrent", [report["settings"]["users"]], _RATE
            label = f"{sizes[0]:,} different\nrequests at once"
        elif (report["workload"], key) == ("knowledge-base", "seconds"):
            kind, sizes, unit = "users", [report["settings"][n] for n in ("users", "document_tokens")], "s"
            label = "{:,} users on one\n{:,}-token document".format(*sizes)
        else:
            continue
        if first[key] and second[key]:  # null where a reply came all at once
            values = first[key]["median"], second[key]["median"]
            if not all(0 < value < math.inf for value in values):
                raise ValueError(values)
            yield Pair((_KINDS.index(kind), *sizes), label, unit, values)


def save_plot(pairs: Sequence[Pair], names: Sequence[str], path: Path) -> None:
    """Every bar is a speed, on one scale where the second server's is 1. The background is opaque."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    ratios = [pair.speeds[0] / pair.speeds[1] for pair in pairs]
    right = 1.48 * max(1, *ratios)  # leaves room for the labels
    layout = ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1)
    with matplotlib.rc_context({"font.size": 12, "text.color": _INK, "text.parse_math": False}):
        figure = Figure(figsize=(10, 0.8 + 0.7 * len(pairs)), dpi=130, layout=layout)
        axes = figure.subplots()
        for server, (lengths, shift) in enumerate([(ratios, -0.19), ([1.0] * len(pairs), 0.19)]):
            rows = [row + shift for row in range(len(pairs))]
            bars = axes.barh(rows, lengths, 0.35, color=_COLOURS[server])
            texts = [f"{format_number(pair.values[server])} {pair.unit}" for pair in pairs]
            axes.bar_label(bars, texts, padding=5, fontsize=11, color=_FAINT_INK if server else _INK)
        for row, ratio in enumerate(ratios):
            text = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
            axes.text(right, row, text, ha="right", va="center", fontsize=17, weight="bold")
        axes.set_yticks(range(len(pairs)), [pair.label for pair in pairs], color=_INK)
        axes.set(xticks=[], xlim=(0, right), ylim=(len(pairs) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0, pad=10)
        axes.set_title("Longer is faster", loc="right", fontsize=11, color=_FAINT_INK, pad=10)
        style: dict[str, Any] = {"frameon": False, "handlelength": 1, "borderaxespad": 0.3, "borderpad": 0}
        axes.legend(axes.containers, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, **style)
        save_image(figure, path)


def main(
    results: Annotated[list[Path], typer.Argument(metavar="RESULT.json...", help="Runs on two URLs.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")],
    names: Annotated[str, typer.Option(metavar="A,B", help="In the order of --url.")] = "Trunkline,peer",
) -> None:
    """Plot `bench cold`, `concurrent` and `knowledge-base`. A repeated figure is taken at the peer's best."""
    servers = [name.strip() for name in names.split(",")]
    if len(servers) != 2 or not all(servers):
        raise typer.BadParameter("takes two names, such as Trunkline,llama.cpp", param_hint="--names")
    try:
        check_image(out, "--out")
        save_plot(read_pairs(results), servers, out)
    except TrunklineError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    typer.run(main)
