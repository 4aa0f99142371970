import pytest

from trunkline.bench.client import BenchError


def test_the_pin_outlasts_four_caches_of_traffic_and_the_control_does_not(start_mock, bench, medians):
    mock = start_mock(remembers=4)
    figures = medians(bench("pinned --json", mock.url))
    assert figures["granted_tokens"] == figures["pinned_reused_tokens"] == 180
    assert figures["control_reused_tokens"] == 0
    assert figures["traffic_tokens"] == sum(len(body["prompt"]) for body in mock.requests[3:-2]) == 1600
    assert [body.get("prefix_length") for body in mock.requests[1:]] == [180, *[None] * 17, 180, None]


def test_the_control_is_reused_when_nothing_evicts_it(start_mock, bench, medians):
    assert medians(bench("pinned --traffic 0 --json", start_mock().url))["control_reused_tokens"] == 180


def test_a_server_without_server_info_needs_its_cache_size_before_anything_runs(start_mock, bench, medians):
    ours, theirs = start_mock(), start_mock("llama.cpp", remembers=4)
    with pytest.raises(BenchError, match="--cache-tokens"):
        bench("pinned", ours.url, theirs.url)
    assert ours.requests == []
    figures = medians(bench("pinned --cache-tokens 1000 --json", theirs.url))
    assert (figures["traffic_tokens"], figures["pinned_reused_tokens"]) == (4000, 0)
