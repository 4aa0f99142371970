"""Documents of ten times the device tier, kept on disk through a flood and a restart."""

import os
from pathlib import Path
from statistics import median

from benchmarks.knowledge_bases.rig import cached, running, say, words

_DOCUMENTS = 20
_QUESTION = [say("user", "What is this about?")]


def measure(model: str, tokens: int, folder: Path) -> dict[str, float]:
    """The device tier holds two documents of `tokens`. The disk holds the library and about a fifth more."""
    documents = {str(number): [say("system", words(tokens, number))] for number in range(_DOCUMENTS)}
    flags = ["--cache-tokens", 2 * tokens, "--disk-cache", folder]
    with running(model, *flags) as rig:
        lengths = {
            name: rig.post("/v1/prefixes", name=name, messages=messages, keep="disk")["tokens"]
            for name, messages in documents.items()
        }
        figures: dict[str, float] = {
            "the library's tokens": sum(lengths.values()),
            "computed": rig.computed_tokens(),
        }
    size_bytes = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    flags += ["--disk-cache-size", size_bytes * 6 // 5]
    with running(model, *flags) as rig:
        flood = [
            rig.chat([say("system", words(tokens, 100 + n)), *_QUESTION]) for n in range(_DOCUMENTS // 2)
        ]
        rig.engine.kill()
    _drop_from_page_cache(folder)
    with running(model, *flags) as rig:
        replies = {name: rig.chat(_QUESTION, prefix=name) for name in documents}
        again = rig.chat([say("user", "And who wrote it?")], prefix=str(_DOCUMENTS - 1))
    return figures | {
        "the library's size, MiB": size_bytes / 2**20,
        "whole after a flood and a kill": sum(
            cached(reply) >= lengths[name] for name, reply in replies.items()
        ),
        "first token, cold, ms": 1000 * median(reply["seconds"] for reply in flood),
        "first token, from disk, ms": 1000 * median(reply["seconds"] for reply in replies.values()),
        "first token, from memory, ms": 1000 * again["seconds"],
    }


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
