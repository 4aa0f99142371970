"""`trunkline simulate`, on small traces whose answers can be worked out another way."""

import json
import subprocess
import sys
from collections import OrderedDict
from random import Random

import pytest
import typer
from typer.testing import CliRunner

from trunkline.bench.simulate import parse_tokens
from trunkline.cli.simulate import simulate
from trunkline.errors import StartupError

app = typer.Typer()
app.command()(simulate)


def line(ids, length=None):
    length = 512 * len(ids) if length is None else length
    return json.dumps({"timestamp": 0, "input_length": length, "output_length": 5, "hash_ids": ids})


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def run(trace):
    def run(lines, options="--cache-tokens 1M --json"):
        trace.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        result = CliRunner().invoke(app, [str(trace), *options.split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in options else result

    return run


def block_lru_hits(requests, capacity):
    cached, hits = OrderedDict(), 0
    for ids in requests:
        hits += sum(block in cached for block in ids)
        for block in reversed(ids):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits


def test_lru_agrees_with_a_model_of_whole_blocks(run):
    random, requests = Random(0), [[0]]
    for index in range(1, 300):
        earlier = random.choice(requests[-40:])[: random.randrange(8)]
        requests.append(earlier + [10 * index + block for block in range(random.randint(1, 4))])
    report = run(map(line, requests), "--cache-tokens 51200 --cache-tokens 10240 --eviction lru --json")
    found = [(result["cache_tokens"], result["cached_tokens"]) for result in report["results"]]
    assert found == [(512 * blocks, 512 * block_lru_hits(requests, blocks)) for blocks in (20, 100)]
    assert "hit_rate" not in report


def test_the_default_policy_keeps_part_of_a_loop_that_defeats_lru(run):
    lines = [line([index % 30]) for index in range(300)]
    assert run(lines, "--cache-tokens 10240 --json --eviction lru")["hit_rate"] == 0
    assert run(lines, "--cache-tokens 10240 --json")["hit_rate"] > 0.4


def test_part_blocks_count_by_the_token(run):
    report = run([line([2**70, "b"], 600), line([2**70, "b"], 600), line([2**70], 600), line([], 0)])
    assert (report["requests"], report["prompt_tokens"]) == (4, 1800)
    assert report["hit_rate"] == (600 + 512) / 1800


def test_blocks_may_have_another_size(run):
    report = run([line([1, 2], 32), line([1, 3], 32)], "--cache-tokens 1k --block-size 16 --json")
    assert report["hit_rate"] == 0.25


def test_a_request_longer_than_the_cache_misses_and_evicts_nothing(run):
    lines = [line([1]), line([1, 2, 3]), line([1])]
    report = run(lines, "--cache-tokens 1024 --json")
    assert (report["hit_rate"], report["oversized_requests"]) == (0.2, 1)
    assert "longer than 1,024 tokens, counted as misses: 1" in run(lines, "--cache-tokens 1024").stderr


def test_a_bom_crlf_and_blank_lines_change_nothing(run):
    lines = [line([1, 2]), line([1, 3])]
    assert run(("\ufeff" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode()) == run(lines)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"input_length": 5', "not JSON"),
        (b"\xff\xfe", "not JSON"),
        (line([1]).encode("utf-16"), "save it as UTF-8"),
        (b"[1]", "not a JSON object"),
        (b'{"input_length": 5}', "hash_ids is missing"),
        (line([1], -1).encode(), "input_length must be an integer"),
        (line([1], True).encode(), "input_length must be .* not true"),
        (line([1], 10**15).encode(), "from 0 to 16,777,216"),
        (line([[1]]).encode(), "hash_ids must be a list"),
        (line([1], 5000).encode(), "needs 10 hash_ids at --block-size 512, not 1"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(run, bad, cause):
    with pytest.raises(StartupError, match=f"trace.jsonl, line 3: .*{cause}"):
        run(line([1]).encode() + b"\n\n" + bad)


def test_an_empty_or_missing_trace_is_refused(run, tmp_path):
    with pytest.raises(StartupError, match="has no requests"):
        run(["", ""])
    with pytest.raises(StartupError, match=r"cannot read .*absent: No such file"):
        simulate(tmp_path / "absent", ["1M"])


@pytest.mark.parametrize("text", ["1500000", "1,500,000", "1_500_000", "1.5M", "1.5 m", "1500k"])
def test_sizes_are_read_as_people_write_them(text):
    assert parse_tokens(text) == 1_500_000


@pytest.mark.parametrize("text", ["0", "-1", "1,5M", "1.5", "1GiB", "3G", "", "9" * 5000])
def test_other_sizes_are_refused(text):
    with pytest.raises(StartupError, match="--cache-tokens"):
        parse_tokens(text)


def test_several_sizes_give_bars_and_an_image(run, tmp_path):
    lines = [line([1]), line([2]), line([2]), line([1])]
    shown = run(lines, f"--cache-tokens 2G --cache-tokens 512 --plot {tmp_path}/rates.png").stdout
    small, large = (row for row in shown.splitlines() if "█" in row)
    assert (small.split()[:3], large.split()[2]) == (["512", "512", "0.250"], "0.500")
    assert large.count("█") == 2 * small.count("█")
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--plot a.txt", "image's name"), ("--plot absent/a.png", "not exist"), ("--eviction fifo", "one of")],
)
def test_bad_options_are_refused_before_the_trace_is_read(run, option, cause):
    with pytest.raises(StartupError, match=cause):
        run(["not a trace"], f"--cache-tokens 1M {option}")


def test_it_needs_neither_torch_nor_matplotlib(trace):
    trace.write_text(line([1]))
    script = (
        "import sys, typer; sys.modules.update(torch=None, matplotlib=None);"
        "from trunkline.cli.simulate import simulate; typer.run(simulate)"
    )
    command = [sys.executable, "-c", script, trace, "--cache-tokens", "1k", "--cache-tokens", "2k"]
    assert "Hit rate" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
