"""The commands of `python -m benchmarks.knowledge_bases`."""

import tempfile
from pathlib import Path

import typer
from rich.console import Console

from benchmarks.knowledge_bases import library, long_chat, long_document, rag
from trunkline.bench.report import format_number, make_table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("long-document", help=long_document.__doc__)
def run_long_document(tokens: int = 200_000, model: str = _MODEL, recurrent: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _show(long_document.measure(model, tokens, Path(folder), recurrent=recurrent))


@app.command("library", help=library.__doc__)
def run_library(tokens: int = 2048, model: str = _MODEL) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _show(library.measure(model, tokens, Path(folder)))


@app.command("long-chat", help=long_chat.__doc__)
def run_long_chat(context: int = 1024, model: str = _MODEL, recurrent: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _show(long_chat.measure(model, context, Path(folder), recurrent=recurrent))


@app.command("rag", help=rag.__doc__)
def run_rag(model: str = _MODEL) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _show(rag.measure(model, Path(folder)))


def _show(figures: dict[str, float]) -> None:
    table = make_table("", "")
    for name, value in figures.items():
        table.add_row(name, format_number(value))
    Console().print(table)


if __name__ == "__main__":
    app()
