import resource
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.gguf_files import TinyGguf
from trunkline.errors import StartupError
from trunkline.sources.gguf.header import read_header

UINT32, STRING, ARRAY = 4, 8, 9


def text(content):
    return struct.pack("<Q", len(content)) + content


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def array(kind, count, items=b""):
    return key(b"list", ARRAY, struct.pack("<IQ", kind, count) + items)


def tensor(name=b"w", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(keys=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"GGUF" + counts + b"".join([*keys, *tensors]) + bytes(1024)


def test_it_reads_what_the_gguf_package_does(tmp_path):
    path = TinyGguf("qwen3_moe", ["Q4_1", "BF16", "Q8_0"]).save(tmp_path / "model.gguf", {"x": ["é", ""]})
    header, expected = read_header(path), gguf.GGUFReader(path)
    fields = {
        name: field.contents() for name, field in expected.fields.items() if not name.startswith("GGUF.")
    }
    assert dict(header.metadata) == fields
    assert {name: (each.shape[::-1], each.start, each.size) for name, each in header.tensors.items()} == {
        each.name: (tuple(each.shape), each.data_offset, each.n_bytes) for each in expected.tensors
    }


@pytest.mark.parametrize(
    "kind", [kind for kind in gguf.GGMLQuantizationType if kind.name not in ("F32", "F16")]
)
def test_it_knows_every_type_that_the_gguf_package_can_dequantize(tmp_path, kind):
    (tmp_path / "one").write_bytes(file(tensors=[tensor(shape=(256,), kind=kind)]))
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except NotImplementedError:
        with pytest.raises(StartupError, match=f"'w' in type {kind.value}, which Trunkline does not know"):
            read_header(tmp_path / "one")
    else:
        found = read_header(tmp_path / "one").tensors["w"]
        assert found.format == kind.name.replace("BF16", "bfloat16")
        assert found.size == 256 // block_weights * block_bytes


DAMAGED = {
    "not a GGUF file": b"",
    "version 1": file(version=1),
    "big-endian": file(version=3 << 24),
    "cut off.*its header": file([key(b"a", STRING, text(bytes(9999)))])[:5000],
    "cut off.*tensors need": file(tensors=[tensor(offset=2**63)]),
    "claims [0-9,]+ tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "claims [0-9,]+ keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "claims [0-9,]+ array items": file([array(STRING, 2**40)]),
    "claims [0-9,]+ bytes in a name": file([struct.pack("<Q", 2**62)]),
    "over the limit of 128 MiB": file([array(STRING, 2, struct.pack("<Q", 2**64 - 1))]),
    "nested arrays": file([array(ARRAY, 1)]),
    "unknown type 13": file([key(b"a", 13, b"")]),
    "a name in it is not UTF-8": file([key(b"\xff", UINT32, bytes(4))]),
    "'list' is not UTF-8": file([array(STRING, 1, text(b"\xff"))]),
    "'a' twice": file([key(b"a", UINT32, bytes(4))] * 2),
    "'w' twice": file(tensors=[tensor()] * 2),
    "alignment is 0": file([key(b"general.alignment", UINT32, bytes(4))]),
    "alignment is 48": file([key(b"general.alignment", UINT32, struct.pack("<I", 48))]),
    "5 dimensions": file(tensors=[tensor(shape=(1,) * 5)]),
    r"shape \(0, 32\)": file(tensors=[tensor(shape=(32, 0))]),
    "shape .4294967296, 4294967296": file(tensors=[tensor(shape=(2**32, 2**32))]),
    r"Q4_K has shape \(32,\)": file(tensors=[tensor(kind=12)]),
    "'w' is misaligned": file(tensors=[tensor(offset=4)]),
    "'x' .* overlaps": file(tensors=[tensor(), tensor(b"x", offset=32)]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(tmp_path, message):
    (tmp_path / "bad").write_bytes(DAMAGED[message])
    with pytest.raises(StartupError, match=message):
        dict(read_header(tmp_path / "bad").metadata)


FUZZER = """
import sys
from collections import Counter
from pathlib import Path
from random import Random
from trunkline.errors import StartupError
from trunkline.sources.gguf.header import read_header
from trunkline.sources.gguf.source import GgufSource

random, outcomes = Random(0), Counter()
for path in map(Path, sys.argv[1:]):
    sound = path.read_bytes()[: min(tensor.start for tensor in read_header(path).tensors.values())]
    # Most of a header is names and tokens, so the bytes that follow a key are chosen more often.
    values = [sound.index(key.encode()) + len(key) for key in read_header(path).metadata]
    with path.open("r+b", buffering=0) as file:
        for _ in range(400):
            damaged = bytearray(sound)
            place = random.choice([random.randrange(len(sound)), random.choice(values) + random.randrange(8)])
            number = random.choice([0, 1, 2**31 - 1, 2**64 - 1, random.randrange(14), random.getrandbits(64)])
            patch = number.to_bytes(8, "little")[: random.choice([1, 4, 8])]
            damaged[place : place + len(patch)] = patch
            file.seek(0)
            file.write(damaged[: len(sound)])
            try:
                source = GgufSource(path)
                source.config([]), source.tokenizer_json(), source.spellings(), source.generation_config()
                source.special_tokens(), source.chat_templates()
                outcomes["opened"] += 1
            except StartupError:
                outcomes["refused"] += 1
print(outcomes["opened"], outcomes["refused"])
"""


def test_random_damage_is_refused_or_harmless_within_little_memory_and_time(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    families = ("qwen3_moe", "gemma3", "lfm2", "qwen3_5")
    paths = [TinyGguf(family).save(tmp_path / family) for family in families]
    result = subprocess.run(
        [sys.executable, "-c", FUZZER, *paths], capture_output=True, text=True, preexec_fn=cap
    )
    assert result.returncode == 0, result.stderr
    opened, refused = map(int, result.stdout.split())
    assert opened > 100
    assert refused > 500
