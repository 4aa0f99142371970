"""Each workload, small, against Trunkline itself."""

import pytest

from tests.server.support import Server, save_tiny_chat_model
from tests.tiny import save_tiny_llama
from trunkline.bench.texts import DOCUMENT


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = save_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=20_000)
    with Server(model, "--load-format", "dummy", "--cache-tokens", 1024) as server:
        yield server.url


def test_cold(url, bench, medians):
    figures = medians(bench("cold --lengths 300 --output-tokens 200 --repeats 2 --seed 1 --json", url))
    assert figures["prefill_300"] > 0
    assert figures["decode_300"] > 0


def test_knowledge_base_computes_the_minimum(url, bench, medians):
    command = "knowledge-base --gap 0 --document-tokens 300 --answer-tokens 4 --repeats 1 --seed 2 --json"
    figures = medians(bench(command, url))
    assert figures["computed_tokens"] == figures["minimum_tokens"] == 300 + 8 * 32


def test_the_pin_is_reused_whole(url, bench, medians):
    figures = medians(bench("pinned --seed 3 --json", url))
    assert figures["granted_tokens"] == figures["pinned_reused_tokens"] == 180
    assert figures["traffic_tokens"] == 4096


def test_multiturn_that_fits_is_ideal(url, bench, medians):
    command = "multiturn --clients 5 --rounds 3 --turn-tokens 20 --output-tokens 4 --rate 200 --seed 4 --json"
    figures = medians(bench(command, url))
    assert figures["hit_rate"] == figures["ideal_hit_rate"] == (23 + 47) / (20 + 44 + 68)


def test_no_reply_changes_on_a_hit_or_in_a_batch(tmp_path, bench, medians):
    with Server(save_tiny_chat_model(tmp_path), "--dtype", "bfloat16", "--cache-tokens", 8192) as server:
        figures = medians(bench("consistency --replies 6 --users 4 --output-tokens 64 --json", server.url))
    assert (figures["replies"], figures["changed"], figures["reused_cold"]) == (6, 0, 0)
    assert figures["reused_cached"] > 6 * len(DOCUMENT)
