"""Finds a model's files, in a folder or on the Hugging Face hub."""

import glob
import logging
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.files import read_json

logger = logging.getLogger(__name__)

WHOLE_WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# Nothing that can hold code is ever fetched. Named templates lie in a folder, and `*` matches its slash.
_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def locate_model(model: str, revision: str | None = None) -> Path:
    """The folder that holds `model`. From the hub, all but its weights are downloaded."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download_text_files(model, revision)
    if (folder / "adapter_config.json").is_file():
        raise StartupError(
            f"{model} holds an adapter (adapter_config.json), and Trunkline does not apply adapters. Merge "
            "it into its model, with PEFT's merge_and_unload, or name a folder without that file."
        )
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json and no GGUF file, so it holds no model to load")
    return folder


def locate_tokenizer(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.is_file() or is_path(name):
            raise StartupError(f"--tokenizer {name} is not a folder, nor a name on the hub")
        folder = _download_text_files(name)
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(f"--tokenizer {name} has no tokenizer.json")
    return folder


def is_path(name: str) -> bool:
    """Whether `name` cannot be a repository's."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def list_files(repository: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, revision=revision)
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise _hub_error(repository, revision, error) from None


def downloaded_files(repository: str, revision: str | None) -> list[str]:
    try:
        folder = download_files(repository, revision, [], offline=True)
    except StartupError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def download_files(repository: str, revision: str | None, names: list[str], *, offline: bool = False) -> Path:
    """Returns the folder that holds them."""
    missing = [] if offline else sorted(set(names) - set(downloaded_files(repository, revision)))
    if missing:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        logger.info("downloading %s%s from %s", missing[0], more, repository)
    patterns = list(map(glob.escape, names))
    return _download(
        repository, revision, has_bars=bool(missing), allow_patterns=patterns, local_files_only=offline
    )


def missing_weights(model: str, folder: Path, *, pickles: bool = False) -> list[str]:
    """The weight files that `model` has on the hub, that would be loaded, and that its `folder` lacks."""
    if Path(model).expanduser().is_dir():
        return []
    from huggingface_hub import list_repo_files

    here = _file_names(folder)
    chosen = choose_weights(folder, here, pickles)
    all_here = bool(chosen) and all((folder / name).is_file() for name in chosen)
    if all_here and here & {WHOLE_WEIGHTS, SHARD_INDEX, *_PICKLED_WEIGHTS}:
        return []  # with other file names, only the hub knows whether more exist
    try:
        listed = list_repo_files(model, revision=folder.name)  # a snapshot is named for its commit
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        if all_here:
            return []
        raise _hub_error(model, folder.name, error) from None
    if not (names := choose_weights(folder, listed, pickles)):
        raise _no_weights(model, pickles)
    if absent := set(names) - set(listed):
        raise StartupError(f"{model} lacks {min(absent)}, which it names among its weights")
    return [name for name in names if not (folder / name).is_file()]


def download_weights(model: str, folder: Path, names: list[str]) -> None:
    if names:
        download_files(model, folder.name, names)


def weight_files(folder: Path, *, pickles: bool = False) -> list[Path]:
    """The files to load. With `pickles`, torch's own format will do where there are no safetensors."""
    if not (names := choose_weights(folder, _file_names(folder), pickles)):
        raise _no_weights(folder, pickles)
    return [folder / name for name in names]


def choose_weights(folder: Path, names: Collection[str], pickles: bool) -> list[str]:
    """Which of a model's files, `names`, hold its weights. The order of preference is transformers' own."""
    config = read_json(folder / "config.json") if "config.json" in names else {}
    if (named := config.get("transformers_weights")) is not None:
        if not str(named).endswith((".safetensors", ".safetensors.index.json")) or not _is_inside(named):
            raise StartupError(f"transformers_weights in {folder / 'config.json'} must name its safetensors")
        return _with_shards(folder, named)
    for name in (WHOLE_WEIGHTS, SHARD_INDEX):
        if name in names:
            return _with_shards(folder, name)
    if loose := sorted(name for name in names if name.endswith(".safetensors") and "/" not in name):
        return [name for name in loose if name.startswith("model")] or loose
    pickled = [name for name in _PICKLED_WEIGHTS if pickles and name in names]
    return _with_shards(folder, pickled[0]) if pickled else []


def _with_shards(folder: Path, name: str) -> list[str]:
    """The shards that an index names, or just `name` if it is no index."""
    if not name.endswith(".index.json"):
        return [name]
    shards = read_json(folder / name).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(each, str) for each in shards.values())):
        raise StartupError(f"{folder / name} has no weight_map from tensors to files")
    return sorted(set(shards.values()))


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if path.is_file()}


def _no_weights(model: str | Path, pickles: bool) -> StartupError:
    if pickles:
        return StartupError(f"{model} has no safetensors weights and no pytorch_model.bin")
    return StartupError(
        f"{model} has no safetensors weights and no GGUF file. Pickled files (.bin, .pt) are never loaded."
    )


def _download_text_files(model: str, revision: str | None = None) -> Path:
    return _download(model, revision, has_bars=False, allow_patterns=_TEXT_FILES, ignore_patterns="*/*.json")


def _download(model: str, revision: str | None, *, has_bars: bool, **options: Any) -> Path:
    """Left to itself, the hub's client draws progress bars even if it has every file already."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        return Path(
            snapshot_download(model, revision=revision, tqdm_class=None if has_bars else NoBar, **options)
        )
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise _hub_error(model, revision, error) from None


def _hub_error(model: str, revision: str | None, error: BaseException) -> StartupError:
    """The hub's own reason, and what to do about it."""
    from huggingface_hub import constants, errors

    # Once it has looked in its cache in vain, the client reports that, with the real failure as the cause.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    reason = " ".join(str(error).split())
    if isinstance(error, errors.RevisionNotFoundError):
        advice = f"Give --revision one of the branches, tags or commits at {constants.ENDPOINT}/{model}."
        return StartupError(f"{model} has no revision {revision or 'main'!r}. {advice}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        downloaded = f"downloaded at revision {revision!r}" if revision else "downloaded"
        return StartupError(
            f"{model} is not a folder, nor wholly {downloaded}: unset HF_HUB_OFFLINE to get it"
        )
    if not isinstance(error, errors.HfHubHTTPError):
        return StartupError(f"{model} is not a folder, and cannot be had from {constants.ENDPOINT}: {reason}")
    status = error.response.status_code
    answer = f"The hub answered {status}: {(error.server_message or reason).rstrip('.')}."
    if isinstance(error, errors.GatedRepoError):
        advice = f"Ask for access at {constants.ENDPOINT}/{model}, then {_LOG_IN} with that account's token."
        return StartupError(f"{model} is a gated repository. {answer} {advice}")
    # To hide private repositories, the hub gives anonymous callers 401 for any that it will not show.
    is_anonymous = status == 401 and "authorization" not in error.response.request.headers
    if isinstance(error, errors.RepositoryNotFoundError) or is_anonymous or status == 404:
        names = "the name and the revision" if revision else "the name"
        advice = f"Check {names}. If the repository is private, {_LOG_IN} with a token that may read it."
    elif status in (401, 403):
        advice = f"If your token has expired or lacks a permission, {_LOG_IN} with another."
    else:
        advice = "Try again later."
    return StartupError(f"{model} is not a folder, nor a model that the hub will give. {answer} {advice}")
