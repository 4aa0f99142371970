"""`--config FILE`."""

from pathlib import Path

import pytest

from trunkline.errors import StartupError

both_commands = pytest.mark.parametrize("command", ["serve", "fleet"])


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (path := tmp_path / "trunkline.toml").write_bytes(text.encode(encoding))
        return path

    return config


@both_commands
def test_flags_win_over_the_environment_and_that_over_the_file(start, config, command):
    path = config("port = 1\nmax-queue = 1\ncache_tokens = 111\napi-key = ['file']\nmodel = 'file'")
    variables = {"TRUNKLINE_PORT": "2", "TRUNKLINE_MAX_QUEUE": "2"}
    # 8000 is also the default, and must not be taken for a flag that was left out.
    settings = start(command, variables, "--config", path, "--port", 8000, "--api-key", "flag")
    assert (settings.port, settings.max_queue, settings.cache_tokens) == (8000, 2, 111)
    assert (settings.model, settings.api_key) == ("model", ("flag",))


@both_commands
def test_the_file_alone_is_enough(start, config, command):
    with pytest.raises(StartupError, match="the model is missing"):
        start(command, {}, first=())
    path = config("model = 'org/name'\ncache-size = '2 GiB'\npin = '~/a'\ndtype = 'Float32'\npin-budget = 1")
    settings = start(command, {"TRUNKLINE_CONFIG": str(path)}, first=())
    assert (settings.model, settings.cache_size, settings.dtype) == ("org/name", 2**31, "float32")
    assert (settings.pin, settings.pin_budget) == ((Path.home() / "a",), 1)


def test_one_file_serves_every_command(start, config):
    path = config("replicas = 3\napi_key = 'team:key'\ndraft-steps = 2\nspeculate = 'lookup'")
    assert start("fleet", {}, "--config", path).replicas == 3
    assert start("fleet", {}, "--config", path, "--replicas", 2).replicas == 2
    assert start("serve", {}, "--config", path).draft_steps == 2
    assert start("route", {}, "--config", path, first=["http://127.0.0.1:1"]).tenants() == ["team"]


def test_a_file_from_windows_reads_as_a_clean_one(start, config):
    text = "# mine\nport = 9\napi-key = [\n  'key',\n]\n"
    clean = start("serve", {}, "--config", config(text))
    assert start("serve", {}, "--config", config(text.replace("\n", "\r\n"), "utf-8-sig")) == clean
    with pytest.raises(StartupError, match=r"trunkline\.toml is not UTF-8"):
        start("serve", {}, "--config", config(text, "utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apikey = 'secret'", "'apikey'.*no such setting.*api_key"),
        ("[serve]\napi-key = 'secret'", "'serve'.*no such setting"),
        ("[host]\napi-key = 'secret'", "'host'.*must be a string"),
        ("[dtype]\napi-key = 'secret'", "'dtype'.*must be a string"),
        ("api-key = secret", "not valid TOML.*line 1"),
        ("api-key = [['secret']]", "'api-key'.*must be a string"),
        ("api-key = 5318008", "'api-key'.*must be a string$"),
        ("api-key = ''", "'api-key'.*cannot be empty"),
        ("api-key = 'secret'\napi_key = 'secret'", "'api_key'.*twice"),
        ("shared-cache = 'http://:secret@host'", "'shared-cache'.*redis://"),
        ("max-queue = 0", "'max-queue'.*at least 1, not 0"),
        ("port = '80'", "'port'.*must be an integer, not '80'"),
        ("pin_budget = true", "'pin_budget'.*must be a number"),
        ("cache-size = 'lots'", "'cache-size'.*not a size"),
        ("quantize = 'int3'", "'quantize'.*one of off, int8"),
        ("config = 'other.toml'", "'config'.*cannot name another"),
    ],
)
def test_an_error_names_the_file_and_the_key_and_no_secret(start, config, text, message):
    with pytest.raises(StartupError, match=rf"trunkline\.toml.*{message}") as caught:
        start("serve", {}, "--config", config(text))
    assert "secret" not in str(caught.value)


def test_a_missing_file_and_settings_that_disagree(start, config, tmp_path):
    with pytest.raises(StartupError, match=r"cannot read .*nothing\.toml"):
        start("serve", {}, "--config", tmp_path / "nothing.toml")
    with pytest.raises(StartupError, match=r"not both.*trunkline\.toml"):
        start("serve", {}, "--config", config("cache-size = '1GiB'"), "--cache-tokens", 100)
