"""A model that is split over several GGUF files, each with a header and some of the tensors."""

import re
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.sources.gguf.header import Header, read_header

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def unsplit_name(name: str) -> str:
    return _SHARD.sub("", name)


def shard_names(name: str) -> list[str]:
    """The names of all shards, in order, given that of any one."""
    if not (match := _SHARD.search(name)):
        return [name]
    before, after = name[: match.start(1)], name[match.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(match[2]) + 1)] or [name]


def read_shards(path: Path) -> tuple[list[Path], Header]:
    """The model's files, and one header for them all. `path` is any one of them."""
    header = read_header(path)
    if (count := header.metadata.get("split.count", 1)) in (0, 1):  # merging shards leaves a 0
        return [path], header
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise StartupError(
            f"{path} is one of {count!r:.20} shards, which are found by their names: "
            "keep the endings that they came with, such as -00001-of-00003.gguf"
        )
    if missing := [each.name for each in paths if not each.is_file()]:
        raise StartupError(f"{path} is one of {count} shards, and {missing[0]} is missing from its folder")
    headers = [header if each == path else read_header(each) for each in paths]
    tensors = {name: tensor for each in headers for name, tensor in each.tensors.items()}
    for number, (shard, (metadata, _)) in enumerate(zip(paths, headers, strict=True)):
        if (metadata.get("split.no"), metadata.get("split.count")) != (number, count):
            raise StartupError(f"{shard} is not shard {number + 1} of {count}, as its name says")
    expected = headers[0].metadata.get("split.tensors.count")
    if not expected == len(tensors) == sum(len(each.tensors) for each in headers):
        raise StartupError(f"the shards of {paths[0]} are not from one split: download them all again")
    return paths, Header(headers[0].metadata, tensors)
