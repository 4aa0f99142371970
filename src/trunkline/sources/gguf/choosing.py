"""Chooses one model among the GGUF files of a folder, or of a repository on the hub."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from trunkline.errors import StartupError
from trunkline.sources.gguf.header import is_gguf
from trunkline.sources.gguf.shards import shard_names, unsplit_name

DEFAULT_TAG = "Q4_K_M"
# Vision projectors, multi-token heads and importance matrices are published beside models, in their format.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.gguf$|^\.", re.IGNORECASE)
_QUANTIZED_TAG = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|MXFP4|NVFP4)\w*", re.IGNORECASE)
_FLOAT_TAG = re.compile(r"(?<![a-z\d])(?:BF16|FP?16|FP?32)(?![a-z\d])", re.IGNORECASE)


def gguf_models(names: Iterable[str]) -> list[str]:
    """One file for each model among `names`: of a split model, its first shard."""
    first_shards: dict[str, str] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name):
            first_shards.setdefault(unsplit_name(name), name)
    return list(first_shards.values())


def model_in_folder(folder: Path) -> Path | None:
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    models = gguf_models(names)
    if not models and "config.json" not in names:
        models = [name for name in names if not _COMPANION.search(name) and is_gguf(folder / name)]
    if len(models) > 1:
        raise StartupError(f"{folder} holds several GGUF models, so name one of them: {_listed(models)}")
    return folder / models[0] if models else None


def files_with_tag(repository: str, names: Collection[str], tag: str) -> list[str]:
    """The shards of the one model that `tag` stands for. A file's name will do as a tag."""
    if not (models := gguf_models(names)):
        raise StartupError(f"{repository} has no GGUF model, so name it without a tag")
    wanted = tag.lower()
    matches = [name for name in models if wanted in (_tag(name).lower(), name.lower())]
    matches = matches or [name for name in models if _tag(name).lower() == f"ud-{wanted}"]
    if not matches:
        tags = _listed(sorted({_tag(name) for name in models}))
        raise StartupError(f"{repository} has no {tag} file. Name it as {repository}:TAG, with one of {tags}")
    if len(matches) > 1:
        raise StartupError(
            f"{repository} has several {tag} files. Name it as {repository}:FILE, with one of "
            + _listed(matches)
        )
    shards = shard_names(matches[0])
    if missing := [name for name in shards if name not in names]:
        raise StartupError(f"{repository} lacks the shard {missing[0]!r}")
    return shards


def _tag(name: str) -> str:
    """The quantization that a file's name states, or else the name itself."""
    tags: list[str] = _QUANTIZED_TAG.findall(name) or _FLOAT_TAG.findall(name)
    return tags[-1] if tags else name


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
