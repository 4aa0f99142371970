"""Whole runs, by a clock that advances with the work and not with time."""

import json
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.rig import Rig
from trunkline.errors import StartupError
from trunkline.messages import Generated
from trunkline.settings import Settings
from trunkline.training import run, teacher
from trunkline.training.folder import TrainingFolder, open_folder
from trunkline.training.trainer import Trainer


class Killed(BaseException):
    pass


def train(model, out, seconds, *, pause_at=None, kill_at=None, prompts=None, data_bytes=2**30):
    """Each step of the engine takes a second, and each update ten. Returns the outcome and what was shown."""
    clock, shown, stop = [0.0], [], Event()

    def show(spent, activity):
        shown.append((spent, activity.split(":")[0]))
        clock[0] += 10 if activity.startswith("Training") else 1
        if pause_at and spent >= pause_at:
            stop.set()
        if kill_at and spent >= kill_at:
            raise Killed

    settings = Settings(model=str(model), device="cpu", dtype="float32", threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        patch.setattr(run, "_HELD_OUT_PROMPTS", 8)
        patch.setattr(run, "_HELD_OUT_SHARE", 0.3)
        patch.setattr(teacher, "_CONVERSATIONS_AT_ONCE", 16)
        patch.setattr(Trainer, "batch_tokens", 200)
        return run.train(run.TrainingJob(settings, out, seconds, prompts, data_bytes, 0.0, stop, show)), shown


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("head")
    return out, *train(model, out, 1200)


def ledger(out):
    return json.loads((out / "training" / "ledger.json").read_text())


def test_a_run_learns_within_its_time(trained):
    _, outcome, shown = trained
    assert 1000 < shown[-1][0] <= 1200
    assert outcome.held_out.accuracy[0] > 0.3  # chance is 1 in 320


def test_the_engine_accepts_as_many_tokens_as_the_report_says(model, trained):
    out, outcome, _ = trained
    rig = Rig(model, threads=1, speculate="eagle3", draft_model=str(out), draft_steps=2)
    verified = []
    for tokens, _, hidden in TrainingFolder(out, None).held_out():
        rig.submit(tokens[: -len(hidden)].tolist(), len(hidden), logprobs=None)
        events = rig.engine.run_until_idle().events
        verified += [event for event in events if isinstance(event, Generated)][1:]
    assert sum(len(event.tokens) for event in verified) == outcome.held_out.tokens
    assert outcome.held_out.acceptance_length > 1.3
    assert outcome.held_out.tokens / len(verified) == pytest.approx(
        outcome.held_out.acceptance_length, rel=0.03
    )


def test_the_vocabulary_is_reduced_and_mapped_both_ways(make_model, tmp_path):
    model = make_model(vocab_size=9000, max_position_embeddings=32, num_hidden_layers=2)
    train(model, tmp_path, 200)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors["lm_head.weight"].shape == (8192, 96)
    assert torch.equal(tensors["d2t"] + torch.arange(8192), tensors["t2d"].nonzero()[:, 0])
    assert all(tensors["t2d"][sample.tokens[-1]] for sample in TrainingFolder(tmp_path, None).samples())


def test_a_run_goes_on_after_a_pause_a_kill_and_its_end(model, tmp_path):
    assert train(model, tmp_path, 600, pause_at=250)[0] is None
    assert (
        ledger(tmp_path)["generated_tokens"]
        == sum(len(s.hidden) for s in TrainingFolder(tmp_path, None).samples())
        > 0
    )

    with pytest.raises(Killed):
        train(model, tmp_path, 600, kill_at=470)
    before = ledger(tmp_path)
    assert before["seconds"] >= 420
    assert before["trained_tokens"] > 0

    first, shown = train(model, tmp_path, 600)
    assert before["seconds"] == shown[0][0] < shown[-1][0] <= 600
    assert first.generated_tokens == before["generated_tokens"]

    basis = TrainingFolder(tmp_path, None).state()["basis.features"].clone()
    second, _ = train(model, tmp_path, 400)
    assert second.minutes > first.minutes + 5
    assert second.trained_tokens > first.trained_tokens > before["trained_tokens"]
    assert torch.equal(TrainingFolder(tmp_path, None).state()["basis.features"], basis)


def test_samples_stay_within_their_room_and_are_renewed(model, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"Question {n}" for n in range(40)))
    _, shown = train(model, tmp_path / "out", 700, prompts=prompts, data_bytes=2**20)
    phases = [activity for _, activity in shown]
    assert phases.count("Preparing to train") > 1
    assert sum(path.stat().st_size for path in tmp_path.glob("out/training/samples-*")) < 1.01 * 2**20


def test_too_little_time_writes_no_head(model, tmp_path):
    with pytest.raises(StartupError, match="raise --minutes"):
        train(model, tmp_path, 2)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_folder_that_is_not_this_runs_is_left_alone(model, make_model, trained, tmp_path):
    out = trained[0]
    (prompts := tmp_path / "prompts.txt").write_text("a\nb")
    before = {path: path.stat().st_mtime_ns for path in [*out.rglob("*"), *model.rglob("*")]}
    for arguments, options, cause in [
        ((model, model), {}, "not empty"),
        ((model, prompts), {}, "cannot use"),
        ((make_model(), out), {}, "another model"),
        ((model, out), {"prompts": prompts}, "other --prompts"),
    ]:
        with pytest.raises(StartupError, match=cause):
            train(*arguments, 100, **options)
    assert before == {path: path.stat().st_mtime_ns for path in [*out.rglob("*"), *model.rglob("*")]}


def test_a_folder_in_use_or_of_another_format_is_refused(model, tmp_path):
    with open_folder(tmp_path, "", ""), pytest.raises(StartupError, match="is using"):
        train(model, tmp_path, 100)
    (tmp_path / "training" / "ledger.json").write_text(json.dumps(ledger(tmp_path) | {"format": 2}))
    with pytest.raises(StartupError, match="not in format 1"):
        train(model, tmp_path, 100)
