"""What cannot be read or written now is not damaged: nothing is deleted for it, and nothing is promised."""

import builtins
import errno
import os
import resource
import shutil
import sqlite3
from array import array
from contextlib import closing, contextmanager

import pytest

from tests.tiers.disk_rig import HOME, SEGMENT, pinning, text, until
from trunkline.records import NamedPin
from trunkline.tier_jobs import ChangePin, RecordPins
from trunkline.tiers.disk import index as disk_index
from trunkline.tiers.disk import tier as disk

DOCUMENT = text(0, 3 * SEGMENT + 40)
OTHER = text(1, 300)
NEW_PIN = NamedPin(HOME, "new", array("i", OTHER[:50]), None)


@pytest.fixture
def pins(rig):
    rig.save(DOCUMENT)
    return rig.pin(DOCUMENT[:180])


def snapshot(rig):
    return {path.name: path.read_bytes() for path in rig.files()}


def after_a_kill(rig, make_rig):
    """A tier on the files as they are now, without the writes of a clean stop."""
    return make_rig(shutil.copytree(rig.folder, rig.folder.with_name("copy")))


@contextmanager
def limited(limit, most):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (most, before[1]))  # binds root too
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


def fail_to_open_payloads(patch, number):
    real_open = open

    def failing_open(path, mode="r", *arguments, **options):
        if str(path).endswith(".safetensors") and "r" in mode:
            raise OSError(number, os.strerror(number))
        return real_open(path, mode, *arguments, **options)

    patch.setattr(builtins, "open", failing_open)
    patch.setattr("io.open", failing_open)


def fail_to_open_the_index(patch, code):
    def connect(target):
        error = sqlite3.OperationalError("not now")
        error.sqlite_errorcode = code
        raise error

    patch.setattr(disk_index, "_connect", connect)


@pytest.mark.parametrize("script", ["", "BEGIN", "BEGIN EXCLUSIVE", "PRAGMA locking_mode = EXCLUSIVE"])
@pytest.mark.parametrize("killed", [False, True])
def test_another_programs_lock_on_the_index_stops_nothing(rig, pins, make_rig, tmp_path, script, killed):
    if not killed:  # or the pins are still in the log
        rig.tier.close()
    folder = shutil.copytree(rig.folder, tmp_path / "browsed")
    with closing(sqlite3.connect(next(folder.glob("*/index.sqlite")), isolation_level=None)) as browser:
        browser.execute(script)
        assert browser.execute("SELECT count(*) FROM pins").fetchall() == [(1,)]
        rig = make_rig(folder)
        assert ([found.pin for found in rig.tier.found_pins()], rig.load(DOCUMENT)) == (pins, len(DOCUMENT))
        assert rig.wait(rig.start_erase()).refusal is None
        assert not rig.shows(DOCUMENT[180:184])
        rig.save(OTHER)
        assert rig.change(pinning(NEW_PIN)) is None
    rig = after_a_kill(rig, make_rig)
    assert (rig.named_pins(), rig.load(DOCUMENT), rig.load(OTHER)) == ([*pins, NEW_PIN], 180, 300)


@pytest.mark.parametrize("code", ["BUSY", "CANTOPEN", "IOERR_READ", "NOMEM", "PERM"])
def test_an_index_that_cannot_be_read_is_left_alone_and_read_later(rig, pins, monkeypatch, code):
    monkeypatch.setattr(disk, "_RETRY_SECONDS", 0.01)
    rig.tier.close()
    before = snapshot(rig)
    with monkeypatch.context() as patch:
        fail_to_open_the_index(patch, getattr(sqlite3, f"SQLITE_{code}"))
        rig.restart()
        rig.save(OTHER)
        assert (rig.tier.found_pins(), rig.load(DOCUMENT)) == ([], 0)
        assert all("not now" in rig.change(job) for job in (pinning(NEW_PIN), ChangePin("", None)))
        rig.restart()
        assert snapshot(rig) == before
    until(rig.tier.found_pins)
    assert (rig.named_pins(), rig.load(DOCUMENT)) == (pins, len(DOCUMENT))


def test_an_io_error_that_sqlite_calls_corruption_is_not_damage(rig, pins, monkeypatch):
    rig.tier.close()
    with monkeypatch.context() as patch:
        fail_to_open_the_index(patch, sqlite3.SQLITE_CORRUPT)
        patch.setattr("pathlib.Path.read_bytes", lambda path: os.read(-1, 1))
        rig.restart()
        assert rig.change(ChangePin("", "absent")) is not None
    rig.restart()
    assert (rig.named_pins(), rig.load(DOCUMENT)) == (pins, len(DOCUMENT))


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.EMFILE, errno.ENOMEM])
def test_a_payload_that_cannot_be_read_now_stays_even_through_a_flush(rig, pins, monkeypatch, number):
    with monkeypatch.context() as patch:
        fail_to_open_payloads(patch, number)
        assert rig.load(DOCUMENT) == 0
        rig.save(OTHER)
        rig.restart()
    assert rig.load(DOCUMENT) == len(DOCUMENT)
    with monkeypatch.context() as patch:
        fail_to_open_payloads(patch, number)
        assert rig.wait(rig.start_erase()).refusal  # the pin ends in a file that holds more
        assert len(rig.payloads()) == 2
        rig.tier.close()
    rig.restart()
    assert not rig.shows(DOCUMENT[180:184])
    assert rig.load(DOCUMENT) == 180


def test_a_refused_erase_is_finished_by_the_next_run(rig, pins, monkeypatch):
    with monkeypatch.context() as patch:
        fail_to_open_the_index(patch, sqlite3.SQLITE_IOERR)
        rig.restart()
        assert rig.wait(rig.start_erase()).refusal
        rig.tier.close()
    rig.restart()
    assert (rig.named_pins(), rig.load(DOCUMENT)) == (pins, 180)
    rig.save(OTHER)
    rig.restart()
    assert rig.load(OTHER) == 300


def test_a_flush_on_a_full_disk_keeps_the_segment_that_a_pin_ends_in(rig, pins):
    with limited(resource.RLIMIT_FSIZE, 0):
        assert rig.wait(rig.start_erase()).refusal
    rig.restart()
    assert rig.load(DOCUMENT) == 180


@pytest.mark.parametrize("stop", ["kill", "clean"])
def test_pin_changes_that_a_full_disk_refuses_are_not_made(rig, pins, make_rig, stop):
    replacement = NamedPin(HOME, pins[0].name, NEW_PIN.tokens, None)
    with limited(resource.RLIMIT_FSIZE, 0):
        for job in [pinning(NEW_PIN), pinning(replacement), ChangePin("", pins[0].name), ChangePin("", None)]:
            assert "the disk cache cannot be written" in rig.change(job)
        assert rig.change(ChangePin("", "absent")) is None
    assert rig.named_pins() == pins
    if stop == "clean":
        rig.tier.close()
    rig = after_a_kill(rig, make_rig)
    assert (rig.named_pins(), rig.load(DOCUMENT)) == (pins, len(DOCUMENT))


def test_a_lapse_that_a_full_disk_refuses_is_written_later(rig, pins, make_rig):
    with limited(resource.RLIMIT_FSIZE, 0):
        rig.tier.submit(lapse := RecordPins({("", pins[0].name): None}))
        rig.wait(lapse)
    rig.save(OTHER)
    assert after_a_kill(rig, make_rig).named_pins() == []


@pytest.mark.parametrize("name", ["index.sqlite", "index.sqlite-wal"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)])
def test_a_pin_is_stored_though_the_open_index_was_harmed(rig, pins, make_rig, name, harm):
    harm(rig.index().with_name(name))
    assert rig.change(pinning(NEW_PIN)) is None
    assert after_a_kill(rig, make_rig).named_pins() == [*pins, NEW_PIN]


def test_a_stop_half_way_through_swapping_the_index_loses_no_pin(rig, pins, make_rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(disk_index.Index, "_install_successor", lambda index: os.read(-1, 1))
        rig.restart()
        assert rig.change(pinning(NEW_PIN)) is None
        rig.tier.close()
    assert after_a_kill(rig, make_rig).named_pins() == [*pins, NEW_PIN]


def test_a_folder_that_goes_away_and_comes_back_keeps_what_it_had(rig, pins, tmp_path):
    rig.folder.rename(tmp_path / "away")
    assert rig.load(DOCUMENT) == 0
    rig.save(OTHER)  # into a new folder, as under a mount point
    shutil.rmtree(rig.folder)
    (tmp_path / "away").rename(rig.folder)
    rig.save(text(2, 50))
    assert (rig.named_pins(), rig.load(DOCUMENT)) == (pins, len(DOCUMENT))
