"""Whatever happens to the files, the tier starts, logs, returns only right rows, and heals."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.tiers.disk_rig import SEGMENT, SEGMENT_BYTES, Rig, text
from trunkline.tier_jobs import ChangePin

DOCUMENT = text(0, 3 * SEGMENT + 40)
REPOSITORY = Path(__file__).parents[2]


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 4]))


def assert_heals(rig):
    rig.save(DOCUMENT)
    assert rig.load(DOCUMENT) == len(DOCUMENT)
    rig.restart()
    assert rig.load(DOCUMENT) == len(DOCUMENT)


PAYLOAD_DAMAGE = {
    "deleted": lambda path, other: path.unlink(),
    "emptied": lambda path, other: os.truncate(path, 0),
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "swapped": lambda path, other: shutil.copyfile(other, path),
    "flipped length": lambda path, other: flip(path, 6),
    "flipped header": lambda path, other: flip(path, 250),
    "flipped id": lambda path, other: flip(path, 700),
    "flipped row": lambda path, other: flip(path, 70_000),
    "flipped last byte": lambda path, other: flip(path, -1),
}


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("damage", PAYLOAD_DAMAGE)
def test_a_damaged_payload_ends_the_match(rig, caplog, damage, running):
    rig.save(DOCUMENT)
    victim, earlier = rig.payload_with(DOCUMENT[SEGMENT : SEGMENT + 4]), set(rig.payloads())
    rig.save(text(1, SEGMENT) + DOCUMENT[SEGMENT : 2 * SEGMENT])  # the same ids, after another prefix
    [other] = set(rig.payloads()) - earlier - {rig.payload_with(text(1, 4))}
    if running:
        PAYLOAD_DAMAGE[damage](victim, other)
    else:
        rig.restart(lambda: PAYLOAD_DAMAGE[damage](victim, other))
    assert rig.load(DOCUMENT) == SEGMENT
    assert victim.name in caplog.text
    assert_heals(rig)


def test_a_fault_that_repeats_is_logged_once(rig, caplog):
    for seed in range(10):
        rig.save(text(seed, 300))
    for path in rig.payloads():
        flip(path, -1)
    assert [rig.load(text(seed, 300)) for seed in range(10)] == [0] * 10
    assert len(caplog.records) == 1
    assert_heals(rig)


INDEX_DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, 5000),
    "overwritten": lambda path: path.write_bytes(random.Random(0).randbytes(20_000)),
}


@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_payloads_outlive_an_index_that_is_damaged_between_runs(rig, caplog, damage):
    rig.save(DOCUMENT)
    rig.save(text(1, 300))
    rig.restart(lambda: INDEX_DAMAGE[damage](rig.index()))
    assert "index" in caplog.text
    assert rig.load(DOCUMENT[:200] + text(2, 50)) == 200
    rig.restart()
    assert rig.load(DOCUMENT) == len(DOCUMENT)
    rig.erase()
    assert not any(map(rig.shows, [DOCUMENT[:4], text(1, 4)]))  # nor one that nothing has asked for since
    assert_heals(rig)


def test_payloads_that_the_index_does_not_list_count_against_the_bound_and_go_first(make_rig):
    rig = make_rig(max_bytes=6 * SEGMENT_BYTES + 2**18)
    rig.save(text(1, 3 * SEGMENT))
    rig.save(text(2, 3 * SEGMENT))
    rig.restart(lambda: rig.index().unlink())
    assert rig.load(text(1, 3 * SEGMENT)) == 3 * SEGMENT
    rig.save(text(3, 3 * SEGMENT))
    assert [rig.load(text(seed, 3 * SEGMENT)) // SEGMENT for seed in (1, 2, 3)] == [3, 0, 3]


def test_pins_outlive_an_index_that_is_cut_short_and_the_damaged_file_is_kept(rig):
    pins = rig.pin(DOCUMENT[:180])
    for seed in range(20):
        rig.save(text(seed, 3 * SEGMENT))
    rig.restart(lambda: os.truncate(rig.index(), 6 * 4096))
    assert rig.named_pins() == pins
    assert rig.index().with_suffix(".damaged").stat().st_size == 6 * 4096
    rig.erase()
    assert not rig.shows(text(1, 4))
    assert rig.load(DOCUMENT[:180]) == 180


@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_an_index_damaged_while_running_loses_nothing(rig, damage):
    rig.save(DOCUMENT)
    pins = rig.pin(DOCUMENT)
    rig.restart()
    INDEX_DAMAGE[damage](rig.index())
    rig.save(text(1, 300))
    rig.restart()
    assert [rig.load(DOCUMENT), rig.load(text(1, 300))] == [len(DOCUMENT), 300]
    assert rig.named_pins() == pins


def test_no_flipped_bit_in_the_index_gives_wrong_rows_or_a_wrong_pin(rig, tmp_path):
    rig.save(DOCUMENT)
    pins = rig.pin(DOCUMENT[:180])
    rig.restart(lambda: shutil.copytree(rig.folder, tmp_path / "sound"))
    in_use = [offset for offset, byte in enumerate(rig.index().read_bytes()) if byte]
    pins_found = set()
    for offset in [*in_use[:30], *random.Random(0).sample(in_use, 60)]:

        def damage(offset=offset):
            shutil.copytree(tmp_path / "sound", rig.folder, dirs_exist_ok=True)
            flip(rig.index(), offset)

        rig.restart(damage)
        assert rig.named_pins() in ([], pins)
        pins_found.add(len(rig.named_pins()))
        assert rig.load(DOCUMENT) == len(DOCUMENT)
        rig.save(text(1, 5))
        assert rig.load(text(1, 5)) == 5
    assert pins_found == {0, 1}


@pytest.mark.parametrize("removed", ["folder", "payloads"])
def test_saves_notice_that_the_cache_was_removed(rig, removed):
    rig.save(DOCUMENT)
    if removed == "folder":
        shutil.rmtree(rig.folder)
    for path in rig.payloads():
        path.unlink()
    assert_heals(rig)


def test_an_unusable_folder_is_a_miss_until_it_is_usable(make_rig, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way")
    rig = make_rig()
    assert "File exists" in rig.change(ChangePin("", "manual"))
    rig.save(DOCUMENT)
    rig.erase()
    assert rig.load(DOCUMENT) == 0
    assert "File exists" in caplog.text
    (tmp_path / "cache").unlink()
    assert_heals(rig)


def test_jobs_end_even_if_the_pools_raise(rig, monkeypatch, caplog):
    rig.save(DOCUMENT[:SEGMENT])
    with monkeypatch.context() as patch:
        patch.setattr(rig.rows, "read", lambda *_: 1 / 0)
        patch.setattr(rig.rows, "write", lambda *_: 1 / 0)
        rig.save(DOCUMENT)
        assert rig.load(DOCUMENT) == 0
    assert "cannot save: division by zero" in caplog.text
    assert "cannot load: division by zero" in caplog.text
    assert_heals(rig)


def test_a_load_follows_a_segment_that_is_replaced_under_it(rig, caplog):
    rig.save(DOCUMENT[:180])
    loading, replaced, write = threading.Event(), threading.Event(), rig.rows.write
    rig.rows.write = lambda slots, state: (loading.set(), replaced.wait(), write(slots, state))
    load = rig.start_load(DOCUMENT)
    loading.wait()
    rig.save(DOCUMENT)
    replaced.set()
    assert rig.finish_load(load) == len(DOCUMENT)
    assert not caplog.records


@pytest.mark.parametrize("largest_file", [0, 100_000])
def test_writes_that_the_kernel_cuts_short_leave_nothing_behind(rig, caplog, largest_file):
    rig.save(DOCUMENT[:SEGMENT])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))  # binds root too
    try:
        rig.save(DOCUMENT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save" in caplog.text
    assert rig.load(DOCUMENT) == SEGMENT
    assert not list(rig.folder.rglob("*.partial"))
    assert_heals(rig)


def in_child(function, folder, wrapper=()):
    code = f"from {__name__} import *; {function.__name__}(Path({str(folder)!r}))"
    command = [*wrapper, sys.executable, "-c", code]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


def die_in_a_write(folder):
    rig = Rig(folder)
    rig.pin(DOCUMENT[:180])
    rig.save(DOCUMENT[: 2 * SEGMENT])

    def tear_and_die(draft, target):
        os.truncate(draft, 50_000)
        os.kill(os.getpid(), signal.SIGKILL)

    os.replace = tear_and_die
    rig.save(DOCUMENT)


def test_a_kill_in_a_write_loses_only_that_write(make_rig, tmp_path):
    assert in_child(die_in_a_write, tmp_path / "cache").returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    rig = make_rig()
    assert rig.load(DOCUMENT) == 2 * SEGMENT
    assert [list(pin.tokens) for pin in rig.named_pins()] == [DOCUMENT[:180]]
    assert not list(tmp_path.rglob("*.partial"))
    assert_heals(rig)


def live_on_a_small_disk(disk):
    def mount(*arguments):
        subprocess.run(["mount", *arguments, disk], check=True)

    mount("-t", "tmpfs", "-o", "size=2m", "tmpfs")
    rig = Rig(disk / "cache")
    for seed in range(1, 12):  # twice the disk: it goes on taking new state in place of old
        rig.save(text(seed, 3 * SEGMENT))
        assert rig.load(text(seed, 3 * SEGMENT)) == 3 * SEGMENT

    def fill_up():
        subprocess.run(["cp", "/dev/zero", disk / "filler"], stderr=subprocess.DEVNULL)

    rig.erase()
    fill_up()
    rig.save(DOCUMENT)
    rig.restart(fill_up)
    rig.save(DOCUMENT)
    assert rig.load(DOCUMENT) == 0
    (disk / "filler").unlink()
    assert_heals(rig)

    rig.save(text(1, 50))
    pins = rig.pin(text(1, 50))
    rig.restart(lambda: mount("-o", "remount,ro,bind"))
    rig.save(text(2, 50))
    assert rig.load(text(2, 50)) == 0
    assert rig.wait(rig.start_erase(keep=[(pins[0].namespace, text(1, 50))])).refusal
    assert rig.load(DOCUMENT) == 0
    mount("-o", "remount,rw,bind")
    rig.save(text(2, 50))
    assert not rig.shows(DOCUMENT[:4])  # the erase that the disk had refused
    assert rig.load(text(1, 50)) == 50
    assert_heals(rig)
    assert rig.named_pins() == pins
    rig.tier.close()


def test_a_really_full_and_a_really_read_only_disk(tmp_path):
    # Permissions do not stop root, so mount a small file system that only the child can see.
    unshare = ["unshare", "--map-root-user", "--mount"]
    probe = [*unshare, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system does not allow private mounts")
    child = in_child(live_on_a_small_disk, tmp_path, unshare)
    assert child.returncode == 0, child.stderr
    assert "the disk is full" in child.stderr
    assert "Read-only file system" in child.stderr
