"""Finds the model that a user's name stands for: a file, a folder, or a repository on the hub."""

from contextlib import suppress
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.sources import hub
from trunkline.sources.folder import FolderSource
from trunkline.sources.gguf.choosing import DEFAULT_TAG, files_with_tag, gguf_models, model_in_folder
from trunkline.sources.gguf.header import is_gguf
from trunkline.sources.gguf.source import GgufSource
from trunkline.sources.source import ModelSource


def open_source(
    name: str, tokenizer: str | None = None, *, revision: str | None = None, pickles: bool = False
) -> ModelSource:
    """From the hub, a GGUF file is downloaded now, and of any other model all but its weights.

    `revision` is of the model, and not of the `tokenizer`. Weights that come later are of the same commit.
    """
    if revision is not None and Path(name).expanduser().exists():
        raise StartupError(f"--revision is for a model on the hub, and {name} is a file or a folder here")
    borrowed = FolderSource(hub.locate_tokenizer(tokenizer)) if tokenizer else None
    preferred = (".safetensors", "pytorch_model.bin") if pickles else (".safetensors",)
    if path := _locate_gguf(name, revision, preferred):
        return GgufSource(path, borrowed)
    repository = None if Path(name).expanduser().is_dir() else name
    return FolderSource(hub.locate_model(name, revision), repository, pickles, borrowed)


def _locate_gguf(name: str, revision: str | None, preferred: tuple[str, ...]) -> Path | None:
    """None for a model in another format, or one that also has files with a `preferred` ending."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".gguf" and not is_gguf(path):
            raise StartupError(
                f"{name} is a file, but not a GGUF file: name one of those, or a folder with config.json "
                "and safetensors weights"
            )
        return path
    if path.is_dir():
        has_preferred = any(each.name.endswith(preferred) for each in path.glob("*"))
        return None if has_preferred else model_in_folder(path)
    repository, tag = split_hub_name(name)
    if tag or _has_only_gguf(repository, revision, preferred):
        return _download_gguf(repository, revision, tag)
    return None


def split_hub_name(name: str) -> tuple[str, str]:
    """The repository and the tag, which may be empty, in a name that is no file's or folder's."""
    if name.startswith(("http://", "https://", "hf.co/", "huggingface.co/")):
        raise StartupError(
            f"{name} is a web address. Name a model on the hub as OWNER/REPOSITORY, or OWNER/REPOSITORY:TAG "
            "for a GGUF file, or give the path of a file that you have downloaded."
        )
    repository, _, tag = name.partition(":")
    if hub.is_path(repository) or _is_like_a_file(Path(name).expanduser()):
        raise StartupError(f"the model file or folder {name} does not exist")
    if tag and "/" not in repository:
        raise StartupError(
            f"{name} is not a file, nor OWNER/REPOSITORY:TAG on the hub. If it is Ollama's name for a model, "
            f"give the path that follows FROM in `ollama show --modelfile {name}`."
        )
    return repository, tag


def _is_like_a_file(path: Path) -> bool:
    """The names of a few repositories end in .gguf too, as does a file's name that is given as a tag."""
    return path.suffix.lower() == ".gguf" and ":" not in path.name and path.parent.is_dir()


def _has_only_gguf(repository: str, revision: str | None, preferred: tuple[str, ...]) -> bool:
    names = hub.downloaded_files(repository, revision)
    if not any(name.endswith(preferred) for name in names):
        with suppress(StartupError):  # whichever format is then tried reports it
            names = hub.list_files(repository, revision)
    return bool(gguf_models(names)) and not any(name.endswith(preferred) for name in names)


def _download_gguf(repository: str, revision: str | None, tag: str) -> Path:
    tag = tag or DEFAULT_TAG
    try:
        names = hub.list_files(repository, revision)
    except StartupError as unreachable:
        try:
            shards = files_with_tag(repository, hub.downloaded_files(repository, revision), tag)
        except StartupError:
            raise unreachable from None
        return hub.download_files(repository, revision, shards, offline=True) / shards[0]
    shards = files_with_tag(repository, names, tag)
    return hub.download_files(repository, revision, shards) / shards[0]
