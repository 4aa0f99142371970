import json

import pytest

from trunkline.errors import StartupError
from trunkline.frontend.request import Options
from trunkline.frontend.sampling import choose_sampling, read_sampling_defaults, with_model_stops
from trunkline.sources.folder import FolderSource


@pytest.fixture
def choose(tmp_path):
    def choose(config, **options):
        (tmp_path / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        defaults = read_sampling_defaults(FolderSource(tmp_path))
        return choose_sampling(Options(**options), defaults, room=100, vocab_size=300, eos_tokens=frozenset())

    return choose


@pytest.mark.parametrize(
    ("name", "models", "neutral"),
    [
        ("top_k", 1, 0),
        ("top_p", 0.8, 1),
        ("temperature", 0.6, 1),
        ("min_p", 0.1, 0),
        ("repetition_penalty", 1.1, 1),
    ],
)
def test_the_models_setting_applies_unless_the_request_has_its_own(choose, name, models, neutral):
    assert getattr(choose({name: models}), name) == models
    assert getattr(choose({name: models}, **{name: neutral}), name) == neutral
    assert getattr(choose({name: None}), name) == neutral


def test_a_model_without_that_file_has_its_settings_in_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"top_k": 1}')
    assert read_sampling_defaults(FolderSource(tmp_path))["top_k"] == 1


def test_a_model_that_does_not_sample_is_greedy_unless_asked(choose):
    config = {"do_sample": False, "temperature": 0.6}
    assert (choose(config).temperature, choose(config, temperature=0.9).temperature) == (0, 0.9)


def test_max_new_tokens_is_a_default_and_no_cap(choose):
    lengths = [choose({"max_new_tokens": 20}, max_tokens=asked).max_tokens for asked in (None, 0, 50, 500)]
    assert lengths == [20, 0, 50, 100]


def test_the_models_banned_tokens_stay_banned_unless_the_request_biases_them(choose):
    config = {"suppress_tokens": [5, 6, 300], "bad_words_ids": [[7], [8, 9]]}
    assert choose(config, logit_bias={6: 1, 10: 2}).logit_bias == {5: -100, 6: 1, 7: -100, 10: 2}


def test_the_models_stop_strings_apply_as_its_end_tokens_do(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"stop_strings": "User:"}')
    defaults = read_sampling_defaults(FolderSource(tmp_path))
    assert with_model_stops(Options(stop=["x"]), defaults).stop == ["x", "User:"]
    assert with_model_stops(Options(stop=["x"], ignore_eos=True), defaults).stop == ["x"]


def test_a_bad_setting_stops_start_up_and_an_unsupported_one_is_named(choose, caplog):
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p must be"):
        choose({"top_p": 2})
    choose({"typical_p": 0.9, "num_beams": 1, "suppress_tokens": []})
    assert "sets typical_p, which" in caplog.text


def test_a_seed_of_minus_one_is_none(choose):
    assert [choose({}, seed=seed).seed for seed in (-1, 0, -2)] == [None, 0, 2**64 - 2]
