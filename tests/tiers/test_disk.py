"""What the disk tier matches, keeps and erases when nothing goes wrong."""

import random
import stat
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest
import torch
from safetensors.torch import load_file

from tests.tiers.disk_rig import HOME, SEGMENT, SEGMENT_BYTES, pinning, text, true_state, until
from trunkline.errors import StartupError
from trunkline.records import CHECKPOINT, NamedPin, Namespace
from trunkline.sources.folder import FolderSource
from trunkline.tier_jobs import ChangePin
from trunkline.tiers.disk import store as disk_store
from trunkline.tiers.disk import tier as disk

ALICE, BOB = Namespace("alice"), Namespace("bob")
DOCUMENT = text(0, 3 * SEGMENT + 40)


@pytest.mark.parametrize("shared", [0, 1, SEGMENT - 1, SEGMENT, SEGMENT + 1, 180, len(DOCUMENT)])
def test_a_match_ends_at_any_token_after_a_restart(rig, shared):
    rig.save(DOCUMENT)
    rig.restart()
    assert rig.load(DOCUMENT[:shared] + text(1, 200)) == shared


@pytest.mark.parametrize("start", [1, SEGMENT - 1, SEGMENT, 3 * SEGMENT + 5, len(DOCUMENT)])
def test_a_load_starts_at_any_position(rig, start):
    rig.save(DOCUMENT)
    assert rig.load(DOCUMENT + text(1, 9), start=start) == len(DOCUMENT) - start


def test_a_load_fills_no_more_than_its_slots(rig):
    rig.save(DOCUMENT)
    assert rig.load(DOCUMENT, start=10, room=200) == 200


@pytest.mark.parametrize("on_host", [1, 40, SEGMENT + 50, len(DOCUMENT)])
def test_a_save_joins_device_and_host_rows(rig, on_host):
    rig.save(DOCUMENT, on_host=on_host)
    assert rig.load(DOCUMENT) == len(DOCUMENT)


def test_a_longer_last_segment_replaces_the_one_it_extends(rig):
    for length in [10, 50, SEGMENT, SEGMENT + 1, SEGMENT + 30]:
        rig.save(DOCUMENT[:length])
    assert len(rig.payloads()) == 2
    assert rig.load(DOCUMENT) == SEGMENT + 30


def test_saving_what_is_stored_reads_and_writes_nothing(rig):
    rig.save(DOCUMENT)
    before = {path: path.stat().st_mtime_ns for path in rig.files()}
    for length in [len(DOCUMENT), SEGMENT, 180]:
        rig.save(DOCUMENT[:length])
    assert rig.rows.tokens_read == len(DOCUMENT)
    assert {path: path.stat().st_mtime_ns for path in rig.files()} == before


def common_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


@pytest.mark.parametrize("seed", range(3))
def test_random_saves_erases_and_restarts_match_a_list_of_what_was_saved(rig, seed):
    chance = random.Random(seed)
    saved = {ALICE: [], BOB: []}

    def relative(namespace):
        base = chance.choice([[], *saved[namespace]])
        return base[: chance.randint(0, len(base))] + chance.choices([1, 257], k=chance.randint(1, 200))

    for _ in range(120):
        namespace, dice = chance.choice([ALICE, BOB]), chance.random()
        if dice < 0.08:
            kept = [tokens[: chance.randint(1, len(tokens))] for tokens in saved[namespace][-3:] * 2]
            rig.erase(namespace.tenant, [(namespace, tokens) for tokens in kept])
            saved[namespace] = kept
        elif dice < 0.12:
            rig.restart()
        else:
            saved[namespace].append(relative(namespace))
            rig.save(saved[namespace][-1], namespace)
        for probe in [relative(namespace), *saved[namespace][-2:]]:
            longest = max((common_length(probe, old) for old in saved[namespace]), default=0)
            assert rig.load(probe, namespace) == longest


def test_namespaces_share_nothing(rig):
    rig.save(DOCUMENT, Namespace("ab", "c"))
    for other in [HOME, Namespace("ab"), Namespace("a", "bc"), Namespace("abc"), Namespace("ab", "\ud800")]:
        assert rig.load(DOCUMENT, other) == 0
    assert rig.load(DOCUMENT, Namespace("ab", "c")) == len(DOCUMENT)


def test_another_fingerprint_misses_and_leaves_the_first_its_state_and_pins(rig):
    rig.save(DOCUMENT)
    pins = rig.pin(DOCUMENT[:180])
    rig.restart(fingerprint=b"other weights")
    assert rig.load(DOCUMENT) == 0
    assert rig.named_pins() == []
    rig.pin()
    rig.restart(fingerprint=b"model")
    assert rig.load(DOCUMENT) == len(DOCUMENT)
    assert rig.named_pins() == pins


def test_the_fingerprint_follows_contents_and_settings_but_not_the_folders_name(tmp_path):
    def of(name, config=b"{}", weights=b"abc", dtype="float32"):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_bytes(config)
        if weights:
            (folder / "model.safetensors").write_bytes(bytes(3 * 2**20) + weights)
        return FolderSource(folder).fingerprint({"dtype": dtype})

    assert of("a") == of("b")
    others = [of("c", config=b"{ }"), of("d", weights=b"abd"), of("e", weights=b""), of("f", dtype="float16")]
    assert len({of("g"), *others}) == 5


def test_the_fingerprint_tells_pickled_heads_apart(tmp_path):
    (tmp_path / "config.json").write_bytes(b"{}")
    found = set()
    for weights in (b"one", b"other"):
        (tmp_path / "pytorch_model.bin").write_bytes(weights)
        found.add(FolderSource(tmp_path, pickles=True).fingerprint({}))
    assert len(found) == 2


@pytest.mark.parametrize("at", [1, 100, SEGMENT - 1, SEGMENT, 2 * SEGMENT + 5, len(DOCUMENT) - 9])
def test_it_says_where_a_prompt_leaves_what_it_has_and_how_that_went_on(rig, at):
    rig.save(DOCUMENT[:at] + text(2, 9))
    rig.save(DOCUMENT)
    rig.save(DOCUMENT[:at] + [CHECKPOINT] * 5)
    rig.restart()
    load = rig.start_load(DOCUMENT[:at] + text(1, 50))
    assert rig.finish_load(load) == at
    known, instead = rig.wait(load).divergence
    assert (known, list(instead)) == (at, DOCUMENT[at : at + 48])


def test_the_safetensors_library_reads_a_payload(rig):
    rig.save(DOCUMENT[:51])
    [path] = rig.payloads()
    tensors = load_file(path)
    assert tensors["tokens"].tolist() == DOCUMENT[:51]
    for number, rows in enumerate(true_state(HOME, DOCUMENT[:51])):
        assert torch.equal(tensors[f"pool.{number}"], rows)


def test_named_pins_survive_a_restart_and_are_removed_one_by_one(rig):
    pins = [
        NamedPin(Namespace("alice", "salt"), "manual \ud800", array("i", DOCUMENT), 1.5),
        NamedPin(BOB, "rules", array("i", [7]), None),
    ]
    changes = [*map(pinning, pins), ChangePin("alice", pins[0].name), ChangePin("bob", None)]
    for change, remembered in zip(changes, [pins[:1], pins, pins[1:], []], strict=True):
        assert rig.change(change) is None
        rig.restart()
        assert rig.named_pins() == remembered


def room_for(segments):
    return segments * SEGMENT_BYTES + 2**18


class TestBound:
    def test_the_folder_stays_within_it_and_keeps_the_newest(self, make_rig):
        rig = make_rig(max_bytes=room_for(8))
        for seed in range(60):
            rig.save(text(seed, 20 + 37 * seed % 300))
            assert rig.stored_bytes() <= room_for(8)
            assert rig.load(text(seed, 20)) == 20
        assert rig.load(text(0, 20)) == 0

    @pytest.mark.parametrize("use", ["load", "save"])
    @pytest.mark.parametrize("restart", [False, True])
    def test_the_least_recently_used_leaf_goes_first(self, make_rig, use, restart):
        rig = make_rig(max_bytes=room_for(6))
        first, second, third = text(1, 3 * SEGMENT), text(2, 3 * SEGMENT), text(3, 2 * SEGMENT)
        rig.save(first)
        rig.save(second)
        getattr(rig, use)(first)
        if restart:
            rig.restart()
        rig.save(third)
        assert [rig.load(tokens) // SEGMENT for tokens in (first, second, third)] == [3, 1, 2]

    def test_a_prefix_longer_than_it_keeps_its_head(self, make_rig):
        rig = make_rig(max_bytes=room_for(6))
        rig.save(text(1, 20 * SEGMENT))
        assert rig.load(text(1, 20 * SEGMENT)) == 6 * SEGMENT

    def test_a_pin_outlasts_other_traffic_and_a_smaller_bound_until_it_is_removed(self, make_rig):
        rig = make_rig(max_bytes=room_for(8))
        rig.pin(DOCUMENT[:180])
        for seed in range(1, 20):
            rig.save(DOCUMENT[:180] + text(seed, 60))
        rig.save(text(20, 20 * SEGMENT))
        assert rig.load(text(20, 20 * SEGMENT)) == 6 * SEGMENT  # the pin holds two segments, not twenty
        rig.restart(max_bytes=room_for(4))
        assert rig.stored_bytes() <= room_for(4)
        assert rig.load(DOCUMENT) == 180
        rig.pin()
        rig.save(text(21, 20 * SEGMENT))
        assert rig.load(DOCUMENT) == 0

    def test_it_holds_even_against_pins(self, rig):
        rig.pin(text(1, 20 * SEGMENT))
        rig.save(text(1, 20 * SEGMENT))
        rig.restart(max_bytes=room_for(6))
        assert rig.load(text(1, 20 * SEGMENT)) == 6 * SEGMENT

    def test_another_fingerprints_files_count_and_age_out_unless_pinned(self, make_rig):
        rig = make_rig(max_bytes=room_for(6))
        rig.pin(DOCUMENT[: 2 * SEGMENT])
        rig.save(DOCUMENT)
        rig.restart(fingerprint=b"other weights")
        rig.save(text(1, 6 * SEGMENT))
        assert rig.load(text(1, 6 * SEGMENT)) == 4 * SEGMENT
        assert len(rig.payloads()) == 6
        rig.restart(fingerprint=b"model", max_bytes=room_for(3))
        assert rig.load(DOCUMENT) == 2 * SEGMENT

    def test_one_too_small_for_a_segment_says_so(self, make_rig, caplog):
        rig = make_rig(max_bytes=1000)
        rig.save(DOCUMENT)
        assert rig.load(DOCUMENT) == 0
        assert "--disk-cache-size is too small" in caplog.text


class TestErase:
    def test_no_trace_of_the_tenant_is_left_under_any_fingerprint_or_salt(self, rig):
        secrets = [text(seed, 300) for seed in range(1, 4)]
        rig.save(secrets[0], ALICE)
        rig.pin(secrets[0], namespace=ALICE)
        rig.restart(fingerprint=b"other weights")
        rig.pin(secrets[1], namespace=ALICE)
        rig.save(secrets[1], ALICE)
        rig.save(secrets[2], Namespace("alice", "salt"))
        rig.save(DOCUMENT, BOB)
        pieces = [secret[start : start + 4] for secret in secrets for start in (0, 130, 296)]
        assert all(map(rig.shows, pieces))
        assert rig.change(unpin := ChangePin("alice", None, all_models=True)) is None
        assert sorted(list(pin.tokens) for pin in rig.wait(unpin).removed) == secrets[:2]
        rig.erase("alice")
        assert not any(map(rig.shows, pieces))
        assert rig.load(secrets[1], ALICE) == 0
        assert rig.load(DOCUMENT, BOB) == len(DOCUMENT)

    @pytest.mark.parametrize("fingerprint", [b"model", b"other weights"])
    @pytest.mark.parametrize("checkpoint", [0, 5, 6 * SEGMENT])
    def test_it_spares_every_stored_pin_with_its_state(self, rig, fingerprint, checkpoint):
        paths = [DOCUMENT[:end] + [CHECKPOINT] * checkpoint for end in (179, 180)]
        for tokens in [DOCUMENT, *paths]:
            rig.save(tokens, ALICE)
        pins = rig.pin(DOCUMENT[:180], namespace=ALICE)
        rig.restart(fingerprint=fingerprint)
        rig.erase("alice")  # with nothing to keep, as from an engine that has no room for the pin
        assert not rig.shows(DOCUMENT[180:184])
        rig.restart(fingerprint=b"model")
        assert rig.named_pins() == pins
        assert [rig.load(tokens, ALICE) for tokens in [DOCUMENT, *paths]] == [180, *map(len, paths)]

    def test_a_kept_prefix_keeps_only_its_own_tokens(self, rig):
        rig.save(DOCUMENT)
        rig.erase(keep=[(HOME, DOCUMENT[:180])])
        assert not rig.shows(DOCUMENT[180:184])
        assert sum(len(load_file(path)["pool.0"]) for path in rig.payloads()) == 180
        rig.restart()
        assert rig.load(DOCUMENT) == 180

    def test_it_takes_earlier_saves_with_it_and_no_load_overtakes_it(self, rig):
        rig.save(DOCUMENT)
        rig.rows.may_read.clear()
        rig.start_save(text(1, 300))
        rig.start_erase(keep=[(HOME, DOCUMENT[:20])])
        load = rig.start_load(DOCUMENT)
        assert not rig.has_ended(load)
        rig.rows.may_read.set()
        assert rig.finish_load(load) == 20
        assert rig.load(text(1, 300)) == 0

    def test_it_does_not_hold_up_another_tenant(self, rig):
        rig.save(DOCUMENT, BOB)
        rig.rows.may_read.clear()
        rig.start_save(text(1, 300), ALICE)
        erase = rig.start_erase("alice")
        assert rig.load(DOCUMENT, BOB) == len(DOCUMENT)
        assert not rig.has_ended(erase)


def test_a_look_up_does_not_wait_for_a_thread_that_holds_the_catalog(rig):
    rig.save(DOCUMENT)
    with ThreadPoolExecutor(1) as other:
        other.submit(rig.tier._store.catalog.lock.acquire).result()
        load = rig.start_load(DOCUMENT)
        assert not rig.has_ended(load)
        other.submit(rig.tier._store.catalog.lock.release)
    assert rig.finish_load(load) == len(DOCUMENT)


class TestPace:
    @pytest.fixture
    def rig(self, rig, monkeypatch):
        """Its writer rests for ever before any further segment."""
        rig.save(DOCUMENT)
        monkeypatch.setattr(disk, "DUTY_CYCLE", 1e-12)
        monkeypatch.setattr(disk, "_LONGEST_PAUSE_SECONDS", 1e6)
        return rig

    def test_loads_overtake_a_resting_save_and_a_miss_is_answered_at_once(self, rig):
        save = rig.start_save(text(1, 300))
        assert rig.has_ended(rig.start_load(text(2, 300)))
        assert rig.load(DOCUMENT) == len(DOCUMENT)
        assert not rig.has_ended(save)

    def test_pins_are_recorded_during_a_rest(self, rig):
        save = rig.start_save(text(1, 300))
        rig.pin(text(2, 10))
        until(lambda: rig.shows(text(2, 10)))
        assert not rig.has_ended(save)

    @pytest.mark.parametrize("urge", ["expedite", "erase", "close"])
    def test_it_is_dropped_when_someone_waits(self, rig, monkeypatch, urge):
        monkeypatch.setattr(disk, "SAVE_DEADLINE_SECONDS", 1e6)
        save = rig.start_save(text(1, 300))
        {"expedite": rig.tier.expedite_saves, "erase": lambda: rig.erase("bob"), "close": rig.restart}[urge]()
        if urge != "close":
            rig.wait(save)
        assert rig.load(text(1, 300)) == 300

    def test_a_hurry_gives_up_on_what_is_unwritten_but_not_on_later_saves(self, rig, monkeypatch):
        monkeypatch.setattr(disk, "DUTY_CYCLE", 1.0)
        monkeypatch.setattr(disk, "SAVE_DEADLINE_SECONDS", 0.0)
        rig.rows.may_read.clear()
        rig.start_save(text(1, 300))
        rig.start_save(text(2, 300), first_slot=300)
        until(lambda: rig.rows.tokens_read > len(DOCUMENT))
        rig.tier.expedite_saves()
        later = rig.start_save(text(3, 300), first_slot=600)
        rig.rows.may_read.set()
        rig.wait(later)
        assert [rig.load(text(seed, 300)) for seed in (1, 2, 3)] == [SEGMENT, 0, 300]


def test_a_slow_disk_is_passed_over_only_while_recomputing_is_clearly_sooner(rig):
    rig.save(DOCUMENT)
    fast_write = rig.rows.write
    rig.rows.write = lambda slots, state: (time.sleep(0.15), fast_write(slots, state))
    assert rig.load(DOCUMENT) == len(DOCUMENT)
    rig.tier.compute_rate = 1.0
    assert rig.load(DOCUMENT[:5]) == 5
    rig.rows.write = fast_write
    rig.tier.compute_rate = 1e9
    assert rig.load(DOCUMENT) == 0
    assert any(rig.load(DOCUMENT) for _ in range(100))


class TestFolder:
    @pytest.mark.parametrize("exists", [False, True])
    def test_it_is_private(self, make_rig, tmp_path, exists):
        if exists:
            (tmp_path / "cache").mkdir(0o755)
        rig = make_rig()
        rig.save(DOCUMENT)
        for path in [rig.folder, *rig.folder.rglob("*")]:
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)

    def test_other_files_and_other_versions_are_left_alone(self, make_rig, tmp_path, caplog):
        payload_name = "a" * 64 + ".safetensors"
        names = ["index.sqlite", payload_name, f"trunkline-v99/{payload_name}", "trunkline-v1/notes.txt"]
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(name)
        tmp_path.chmod(0o755)
        rig = make_rig(tmp_path, max_bytes=room_for(4))
        rig.save(text(1, 10 * SEGMENT))
        rig.save(DOCUMENT)
        assert rig.load(DOCUMENT) == len(DOCUMENT)
        rig.erase()
        rig.restart()
        assert [(tmp_path / name).read_text() for name in names] == names
        assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
        assert "trunkline-v99" in caplog.text

    def test_a_second_user_is_refused_and_disturbs_nothing(self, rig, make_rig, monkeypatch):
        monkeypatch.setattr(disk_store, "LOCK_PATIENCE_SECONDS", 0.1)
        rig.save(DOCUMENT)
        with pytest.raises(StartupError, match="another Trunkline is using the disk cache"):
            make_rig()
        assert rig.load(DOCUMENT) == len(DOCUMENT)
