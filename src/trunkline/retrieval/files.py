"""Downloads what an embedding or rerank model needs, and none of its exports for other runtimes."""

import re
from pathlib import Path, PurePosixPath

from trunkline.errors import StartupError
from trunkline.sources.hub import choose_weights
from trunkline.sources.repository import Repository

# Nothing that holds code is fetched. sentence-transformers names a module's folder like `1_Pooling`.
_TEXT_FILE = re.compile(r"(((\w+_)?\d+_\w+|additional_chat_templates)/)?[^/]+\.(json|jinja|txt|model|codes)")


def download(model: str) -> tuple[Path, list[Path]]:
    """Returns the model's folder and its weights' files."""
    repository = Repository.open(model)
    text_files = [name for name in repository.names if _TEXT_FILE.fullmatch(name)]
    folder = repository.fetch(text_files)
    paths = [PurePosixPath(name) for name in repository.names]
    weights: list[str] = []
    for module in sorted({PurePosixPath(name).parent for name in text_files}):
        names = [path.name for path in paths if path.parent == module]
        weights += [str(module / name) for name in choose_weights(folder / module, names, pickles=True)]
    if not weights:
        raise repository.unreachable or StartupError(f"{model} has no safetensors or pytorch_model.bin file")
    if absent := set(weights) - set(repository.names):
        raise repository.unreachable or StartupError(
            f"{model} lacks {min(absent)}, one of its weights' files"
        )
    folder = repository.fetch(text_files + weights)
    return folder, [folder / name for name in weights]
