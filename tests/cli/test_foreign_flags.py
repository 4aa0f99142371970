"""Other servers' flags work, or the error says what to use."""

import re

import pytest
import typer
from typer.testing import CliRunner

from trunkline import LLM
from trunkline.cli import app
from trunkline.errors import StartupError
from trunkline.frontend.foreign_flags import FOREIGN_FLAGS
from trunkline.settings import FLAGS

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("command", ["serve", "fleet"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-m a.gguf -c 4096 -t 3 -ngl 99 --jinja -fa on -a my{0}name -ctk q8_0 -ctv q8_0 -md b.gguf -v",
            "a.gguf --max-model-len 4096 --threads 3 --served-model-name my{0}name --kv-cache-dtype int8 "
            "--speculate draft --draft-model b.gguf --log-level debug",
        ),
        ("-fa -hf org/a:Q8_0 --ctx-size=0 --n-gpu-layers 0 -np -1", "org/a:Q8_0 --device cpu"),
        (
            "--model=a --dtype half --max_model_len 64 -tp 1 --enable-prefix-caching --tool-call-parser x",
            "a --dtype float16 --max-model-len 64",
        ),
        (
            "--trust-remote-code --model-path a --context-length 64 --max-total-tokens 99 --api-key -c",
            "a --max-model-len 64 --cache-tokens 99 --api-key=-c",
        ),
        ("a --max-model-len 32k -dev none --load-format safetensors", "a --max-model-len 32000 --device cpu"),
        ("a -c 2K", "a --max-model-len 2048"),
        ("a --max-model-len auto", "a"),
    ],
)
def test_their_command_line_gives_the_settings_of_ours(start, command, theirs, ours):
    assert start(command, {}, *theirs.split(), first=()) == start(command, {}, *ours.split(), first=())


def test_a_fleet_hands_its_replicas_our_flags(monkeypatch):
    handed = []
    monkeypatch.setattr("trunkline.fleet.launcher.run", lambda _, arguments: handed.extend(arguments))
    CliRunner().invoke(app, ["fleet", "-hf", "org/a", "--replicas", "3", "-c", "64"], catch_exceptions=False)
    assert handed == ["org/a", "--max-model-len=64"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--gpu-memory-utilization 0.9", "--cache-size"),
        ("-ngl 20", "--device"),
        ("-fa off", "always on"),
        ("--jinja=false", "always on"),
        ("--max-num-seqs 8", "always on"),
        ("--tensor-parallel-size 2", "not supported"),
        ("--lora a.gguf", "not supported"),
        ("--cache-type-k q4_0", "--kv-cache-dtype"),
        ("-ctk q8_0 -ctv f16", "disagree.*--kv-cache-dtype"),
        ("--embeddings", "--extra-model"),
        ("-c --port 1", "--max-model-len"),
        ("-c", "--max-model-len"),
        ("--hf-token=secret", "HF_TOKEN"),
        ("--lora a.gguf -np 4", "not supported.*\n  -np .*always on"),
        ("--max-model-len lots", "32K"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused_with_advice(start, flags, advice):
    with pytest.raises(StartupError, match=f"^{re.split('[ =]', flags)[0]} .*{advice}") as refusal:
        start("serve", {}, *flags.split())
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("command", ["serve", "fleet"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--api-key first secret", "--api-key.* once for each value"),
        ("-m secret", "more than one MODEL"),
        ("-ctx 8192", "no flag -ctx"),
        ("--speculative-config.method secret", "use --speculate"),
        ("--config vllm.yaml", "YAML.*takes TOML"),
    ],
)
def test_their_ways_of_writing_a_command_get_an_error_that_shows_no_value(start, command, flags, message):
    with pytest.raises(StartupError, match=message) as refusal:
        start(command, {}, *flags.split())
    assert "secret" not in str(refusal.value)


def test_the_table_names_only_flags_that_we_have_and_hides_none_of_them():
    ours = {flag.option for name, flag in FLAGS.items() if name != "model"}
    assert not ours & FOREIGN_FLAGS.keys()
    for flag in FOREIGN_FLAGS.values():
        assert (
            set(re.findall(r"--[a-z-]+", f"{flag.advice} {flag.alone} {[*flag.by_value.values()]}")) <= ours
        )


def test_their_name_as_a_key_a_variable_or_an_argument_gets_ours(start, tmp_path):
    (config := tmp_path / "trunkline.toml").write_text("ctx-size = 64")
    with pytest.raises(StartupError, match=r"'ctx-size'.*use max_model_len$"):
        start("serve", {}, "--config", config)
    with pytest.raises(TypeError, match=r"'gpu_memory_utilization'.*use cache_size"):
        LLM("model", gpu_memory_utilization=0.9)
    config.write_text("dtype = 'Half'\nrevision = 'v2'")
    settings = start("serve", {}, "--config", config, "-c", 64)
    assert (settings.dtype, settings.revision, settings.max_model_len) == ("float16", "v2", 64)
    with pytest.raises(StartupError, match=r"TRUNKLINE_N_CTX.*use TRUNKLINE_MAX_MODEL_LEN$"):
        start("serve", {"TRUNKLINE_N_CTX": "64"})


def test_ollamas_command_gets_ours(start):
    with pytest.raises(StartupError, match="trunkline chat MODEL"):
        start("run", {})


@pytest.mark.parametrize("command", ["", *COMMANDS, "bench cold"])
def test_h_shows_the_help_which_has_only_our_flags(command):
    short, long = (CliRunner().invoke(app, [*command.split(), flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.output) == (0, long.output)
    assert "Usage" in short.output
    assert "--ctx-size" not in short.output
