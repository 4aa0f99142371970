"""A large file is read once, and a remembered hash is never that of other contents."""

import hashlib
import os
import time
from types import SimpleNamespace

import pytest
import xxhash

from trunkline.sources import hashes
from trunkline.sources.hashes import hash_files

CONTENT = bytes(2**20)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "trunkline-file-hashes"


@pytest.fixture
def weights(tmp_path, cache):
    (path := tmp_path / "weights").write_bytes(CONTENT)
    return path


@pytest.fixture
def an_hour_later(monkeypatch):
    monkeypatch.setattr(hashes, "time", SimpleNamespace(time=lambda: time.time() + 3600))


@pytest.fixture
def is_read(monkeypatch):
    """Hashes a file, checks the answer, and says whether the file had to be read."""
    reads, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(given) or file_digest(*given))

    def is_read(path):
        reads.clear()
        assert hash_files([path]) == [xxhash.xxh3_128_hexdigest(path.read_bytes())]
        return bool(reads)

    return is_read


def test_an_old_file_is_read_once(weights, cache, is_read, an_hour_later):
    assert [is_read(weights), is_read(weights)] == [True, False]
    assert list(cache.parent.iterdir()) == [cache]
    assert cache.stat().st_mode & 0o777 == 0o600


def test_a_file_just_written_is_not_remembered(weights, cache, is_read):
    os.utime(weights, (1e9, 1e9))  # as a copy that keeps dates does
    assert [is_read(weights), is_read(weights)] == [True, True]
    assert not cache.exists()


def test_a_change_that_keeps_size_and_date_is_noticed(weights, is_read, an_hour_later):
    before = weights.stat()
    assert is_read(weights)
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # the hour has not really passed
        weights.write_bytes(b"x" + CONTENT[1:])
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_read(weights)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-10] + b'00000000"}'),
        lambda path: path.chmod(0o666),
        lambda path: path.unlink(),
    ],
    ids=["empty", "cut off", "another hash", "writable by all", "missing"],
)
def test_a_damaged_cache_costs_one_reading(weights, cache, is_read, an_hour_later, damage):
    assert is_read(weights)
    damage(cache)
    assert [is_read(weights), is_read(weights)] == [True, False]


def test_a_cache_that_cannot_be_written_leaves_nothing_behind(weights, cache, is_read, an_hour_later):
    cache.mkdir(parents=True)
    assert [is_read(weights), is_read(weights)] == [True, True]
    assert list(cache.parent.iterdir()) == [cache]


def test_the_oldest_hashes_are_dropped(weights, is_read, an_hour_later, monkeypatch):
    monkeypatch.setattr(hashes, "_MAX_REMEMBERED", 1)
    (other := weights.with_name("other")).write_bytes(CONTENT)
    assert [is_read(weights), is_read(other), is_read(other), is_read(weights)] == [True, True, False, True]
