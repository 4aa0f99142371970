"""Version 1 of the disk format, frozen. If this fails, users' caches and pins would no longer open."""

import hashlib
import sqlite3
from contextlib import closing

from tests.tiers.disk_rig import SEGMENT
from trunkline.records import Namespace
from trunkline.sources.folder import FolderSource


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def test_payloads_and_index_are_written_as_version_1_was(rig):
    tokens, namespace = list(range(SEGMENT + 5)), Namespace("tenant", "salt")
    rig.save(tokens, namespace)
    rig.pin(tokens[:9], namespace=namespace)
    rig.tier.close()
    folder = rig.folder / "trunkline-v1"
    payloads = [(path.name, path.read_bytes()) for path in sorted(folder.glob("*.safetensors"))]
    with closing(sqlite3.connect(folder / "index.sqlite")) as index:
        tables = ("segments", "fingerprints", "pins")
        rows = [sorted(index.execute(f"SELECT * FROM {table}")) for table in tables]
    assert digest(payloads) == "c2e6ad4ddda5684e"
    assert digest(rows) == "9000e24761e68ff4"


def test_a_model_keeps_its_fingerprint(tmp_path):
    (tmp_path / "config.json").write_bytes(b"{}")
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    fingerprint = FolderSource(tmp_path).fingerprint({"dtype": "bfloat16", "load_format": "auto"})
    assert digest(fingerprint) == "aa49c5b4d8c5fbd9"
