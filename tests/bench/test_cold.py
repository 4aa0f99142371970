import itertools

import pytest

from tests.bench.mock_server import VOCAB_SIZE, ScriptedServer
from trunkline.bench.client import BenchError
from trunkline.bench.cold import Cold
from trunkline.bench.comparison import Spread, compare


def test_rates_spreads_and_ratios_leave_out_the_warm_up():
    ours = ScriptedServer([99, 1, 4, 2], token_seconds=0.1)
    theirs = ScriptedServer(itertools.repeat(8), token_seconds=0.05)
    comparison = compare(Cold(lengths=(400,), output_tokens=11), [ours, theirs], repeats=3)
    spreads = comparison.servers[0].spreads()
    assert spreads["prefill_400"] == Spread(*map(pytest.approx, (200, 100, 400)))
    assert spreads["decode_400"].median == pytest.approx(10)
    assert comparison.ratios() == pytest.approx({"prefill_400": 4, "decode_400": 0.5, "first_token_400": 4})


def test_an_output_that_comes_all_at_once_has_no_rates():
    comparison = compare(Cold(lengths=(8,)), [ScriptedServer([1, 1]), ScriptedServer([1, 1], 0.1)])
    assert comparison.servers[0].spreads()["decode_8"] is None
    assert list(comparison.ratios()) == ["first_token_8"]


@pytest.mark.parametrize("dialect", ["trunkline", "llama.cpp"])
def test_prompts_have_exact_lengths_and_are_new_on_every_run_and_invocation(start_mock, bench, dialect):
    mock = start_mock(dialect)
    for _ in range(2):
        bench("cold --lengths 30,70 --output-tokens 20 --repeats 2 --json", mock.url)
    asked = [(len(body["prompt"]), body["max_tokens"]) for body in mock.requests]
    assert asked == [(70, 16), (30, 20), (70, 20), (30, 20), (70, 20)] * 2
    assert len({tuple(body["prompt"][:5]) for body in mock.requests}) == 10
    for body in mock.requests:
        assert (body["temperature"], body["ignore_eos"], body["stream"]) == (0, True, True)
        assert max(body["prompt"]) < VOCAB_SIZE


def test_a_seed_repeats_the_prompts_and_a_warm_server_is_noticed(start_mock, bench):
    first, second = start_mock(), start_mock()
    seed = bench("cold --lengths 30 --json", first.url)["seed"]
    bench(f"cold --lengths 30 --seed {seed} --json", second.url)
    assert first.requests == second.requests
    with pytest.raises(BenchError, match="had this prompt cached"):
        bench(f"cold --lengths 30 --seed {seed}", second.url)


def test_two_servers_take_turns_and_the_table_has_ratios(start_mock, bench):
    log = []
    a, b = start_mock(log=log).url, start_mock("llama.cpp", log=log).url
    result = bench("cold --lengths 30 --repeats 3", a, b)
    assert log == [a, b, a, b, b, a, a, b]
    assert all(
        words in result.stdout for words in [a.removeprefix("http://"), "Ratio", "Prefill 30", "of 3 runs"]
    )
    assert f"run 3 of 3 on {b}" in result.stderr
