import sys
import threading

import pytest

from tests.bench.mock_server import VOCAB_SIZE, ScriptedServer, answer
from trunkline.bench import multiturn
from trunkline.bench.multiturn import Multiturn
from trunkline.bench.prompts import PromptSource
from trunkline.errors import TrunklineError

SMALL = "multiturn --clients 6 --rounds 3 --turn-tokens 10 --rate 0"


def prompts_of(mock):
    return [body["prompt"] for body in mock.requests[1:]]  # after the warm-up


@pytest.mark.parametrize("dialect", ["trunkline", "llama.cpp"])
def test_turns_append_the_real_reply_so_a_perfect_cache_is_ideal(start_mock, bench, medians, dialect):
    mock = start_mock(dialect)
    report = bench(SMALL + " --output-tokens 3 --json", mock.url)
    prompts = prompts_of(mock)
    assert [len(prompt) for prompt in prompts] == [10] * 6 + [23] * 6 + [36] * 6
    histories = [prompt + answer(prompt, 3) for prompt in prompts[:12]]
    assert sorted(prompt[:-10] for prompt in prompts[6:]) == sorted(histories)
    assert medians(report)["hit_rate"] == medians(report)["ideal_hit_rate"] == (12 + 25) / (10 + 23 + 36)
    rounds = report["servers"][0]["runs"][0]["rounds"]
    assert [turns["hit_rate"] for turns in rounds] == [0, 12 / 23, 25 / 36]
    assert [turns["ideal_hit_rate"] for turns in rounds] == [0, 12 / 23, 25 / 36]


def test_a_server_that_cannot_tokenize_gets_the_same_lengths(start_mock, bench):
    mock = start_mock("bare")
    assert "n/a" in bench(SMALL + " --output-tokens 3", mock.url).stdout
    assert [len(prompt) for prompt in prompts_of(mock)] == [10] * 6 + [23] * 6 + [36] * 6


def test_clients_in_a_fixed_order_defeat_a_small_cache_and_shuffled_ones_do_not(start_mock, bench, medians):
    def hit_rate(flag):
        command = f"{SMALL} --in-flight 1 --seed 0 {flag} --json"
        figures = medians(bench(command, start_mock(remembers=5).url))
        return figures["hit_rate"] / figures["ideal_hit_rate"]

    assert hit_rate("--no-shuffle") == 0
    assert 0 < hit_rate("--shuffle") < 1


def test_without_the_barrier_rounds_overlap(start_mock, bench):
    mock = start_mock()
    bench(SMALL + " --no-barrier --in-flight 1 --seed 0", mock.url)
    lengths = [len(prompt) for prompt in prompts_of(mock)]
    assert lengths != sorted(lengths) == [10] * 6 + [21] * 6 + [32] * 6


def test_requests_in_flight_reach_the_limit_and_never_pass_it(start_mock, bench):
    mock, together = start_mock(), threading.Barrier(3, timeout=60)
    released, in_flight = [], []

    def hold(body):
        if body is not mock.requests[0]:
            in_flight.append(len(prompts_of(mock)) - len(released))
            together.wait()
            released.append(body)

    mock.before_reply = hold
    bench(SMALL + " --in-flight 3", mock.url)
    assert max(in_flight) == 3


def test_the_default_run_has_the_published_ideal_and_gaps_and_sums_up_its_times(monkeypatch):
    gaps = []
    monkeypatch.setattr(multiturn.time, "sleep", gaps.append)
    result = Multiturn().run(ScriptedServer(range(1000, 1800)), PromptSource(VOCAB_SIZE, 0))
    assert result.overall.ideal_hit_rate == pytest.approx(0.818, abs=5e-4)
    assert result.overall.prompt_tokens == 80 * (55 * 2048 + 45)
    assert result.overall.first_token_mean_seconds == pytest.approx(1399.5)
    assert result.overall.first_token_p90_seconds == pytest.approx(1719.1)
    assert result.rounds[0].first_token_median_seconds == pytest.approx(1039.5)
    assert sum(gaps) == pytest.approx(800 / 16, rel=0.1)
    figures = {figure.key: figure.value for figure in result.figures()}
    assert figures["input_tokens_per_second"] == result.overall.prompt_tokens / result.seconds


def test_the_plot_names_each_server(start_mock, bench, tmp_path):
    urls = start_mock().url, start_mock("bare").url
    bench(f"{SMALL} --repeats 2 --plot {tmp_path}/rounds.svg", *urls)
    assert all(label in (tmp_path / "rounds.svg").read_text() for label in [*urls, "ideal"])


@pytest.mark.parametrize(
    ("name", "message"), [("a.png", "install matplotlib"), ("a.txt", "ending in"), ("no/a.png", "not exist")]
)
def test_a_plot_that_cannot_be_made_is_refused_first(start_mock, bench, tmp_path, monkeypatch, name, message):
    mock = start_mock()
    if name == "a.png":
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(TrunklineError, match=message):
        bench(f"{SMALL} --plot {tmp_path / name}", mock.url)
    assert mock.requests == []
