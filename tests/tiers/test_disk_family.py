"""Runs that use different folders under one `--disk-cache` agree on what is pinned and what is erased."""

import shutil
import sqlite3
from array import array
from contextlib import closing

import pytest

from tests.tiers.disk_rig import HOME, text
from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import ChangePin
from trunkline.tiers.disk.folder import DiskFolder
from trunkline.tiers.disk.replica_folders import divide
from trunkline.tiers.shared.connection import key_of
from trunkline.tiers.shared.flush_record import FlushRecord

SECRET, MANUAL, CHAT = text(1, 300), text(2, 200), text(3, 150)
OTHERS = Namespace("another tenant")


def pin(rig, name, tokens, stamp=0):
    rig.save(tokens)
    assert (
        rig.change(ChangePin("", name, NamedPin(HOME, name, array("i", tokens), None), stamp=stamp)) is None
    )


def pins(rig):
    return {pin.name: list(pin.tokens) for pin in rig.named_pins()}


def stop(*rigs):
    for rig in rigs:
        rig.tier.close()


def is_anywhere(root, content):
    return any(content in path.read_bytes() for path in root.rglob("*") if path.is_file())


@pytest.fixture
def start(make_rig, tmp_path):
    """A fleet's disk tiers, or with 0 replicas a lone server's."""
    return lambda count: [make_rig(folder) for folder in (divide(tmp_path, count) if count else [tmp_path])]


@pytest.mark.parametrize(("before", "between"), [(2, 1), (2, 0), (0, 2)])
def test_what_a_run_of_another_size_erases_is_gone_from_every_folder(start, tmp_path, before, between):
    for rig in start(before):
        pin(rig, "secret", SECRET)
        pin(rig, "manual", MANUAL)
        rig.save(CHAT)
        rig.save(text(4, 50), OTHERS)
        stop(rig)
    for rig in (running := start(between)):
        assert pins(rig) == {"secret": SECRET, "manual": MANUAL}
        rig.change(ChangePin("", "secret"))
    for rig in running:
        assert rig.wait(rig.start_erase()).refusal is None
    stop(*running)
    for erased in (b"secret", *(array("i", tokens[:8]).tobytes() for tokens in (SECRET, CHAT))):
        assert not is_anywhere(tmp_path, erased)
    for rig in start(before):
        assert pins(rig) == {"manual": MANUAL}
        assert [rig.load(SECRET), rig.load(MANUAL), rig.load(text(4, 50), OTHERS)] == [0, 200, 50]


def test_a_replica_that_starts_alone_has_the_changes_that_it_missed(start, tmp_path):
    first, second = start(2)
    for rig in (first, second):
        pin(rig, "replaced", SECRET, stamp=100)
        pin(rig, "removed", SECRET, stamp=100)
    first.save(CHAT)
    pin(second, "replaced", MANUAL, stamp=200)
    second.change(ChangePin("", "removed", stamp=200))
    second.erase()  # while the first has its folder, and is frozen
    record = FlushRecord(DiskFolder(second.folder).flush_record)
    record.read()
    record.stamps[key_of("flushes", "")] = 300
    record.write()
    stop(first, second)

    (first,) = start(1)
    assert (pins(first), first.load(CHAT), first.load(SECRET)) == ({"replaced": MANUAL}, 0, 0)
    first.save(CHAT)
    stop(first)
    assert start(1)[0].load(CHAT) == len(CHAT)


def test_a_lone_servers_own_pin_stays_removed(start):
    stop(*start(2))
    (server,) = start(0)
    pin(server, "secret", SECRET)
    server.erase()
    server.change(ChangePin("", "secret"))
    stop(server)
    assert [pins(rig) for rig in start(2)] == [{}, {}]


def test_a_flush_is_refused_if_an_idle_folder_cannot_be_erased(start, monkeypatch):
    running, idle = start(2)
    idle.save(CHAT)
    stop(idle)

    def refuse(folder, key):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(DiskFolder, "remove", refuse)
        assert running.wait(running.start_erase()).refusal
    assert (running.wait(running.start_erase()).refusal, idle.payloads()) == (None, [])


def test_folders_that_no_fleet_made_are_left_alone(make_rig, tmp_path):
    one, other = (make_rig(tmp_path / f"replica-{number}") for number in (1, 2))
    other.save(CHAT)
    stop(other)
    one.erase()
    assert other.shows(CHAT[:8])


def test_an_index_without_stamps_opens_whole(make_rig, start, tmp_path, caplog):
    old = make_rig(tmp_path / "replica-1")
    pin(old, "manual", MANUAL)
    old.save(CHAT)
    stop(old)
    with closing(sqlite3.connect(old.index())) as index:
        index.execute("DROP TABLE stamps")
    shutil.copytree(old.folder, tmp_path / "replica-2")
    for rig in start(2):
        assert (pins(rig), rig.load(MANUAL), rig.load(CHAT)) == ({"manual": MANUAL}, 200, 150)
    assert not caplog.records


def test_a_pin_whose_row_is_lost_is_not_taken_for_removed(start):
    for rig in (running := start(2)):
        pin(rig, "manual", MANUAL, stamp=100)
    stop(*running)
    with closing(sqlite3.connect(running[0].index())) as index, index:
        index.execute("UPDATE pins SET checksum = 0")
    assert [pins(rig) for rig in start(2)] == [{"manual": MANUAL}] * 2
