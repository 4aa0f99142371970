import threading

import pytest

from tests.bench.mock_server import VOCAB_SIZE, ScriptedServer, common_length
from trunkline.bench.knowledge_base import KnowledgeBase
from trunkline.bench.prompts import PromptSource

SMALL = "knowledge-base --users 4 --gap 0 --document-tokens 100 --question-tokens 8 --answer-tokens 3 --json"


def test_tokens_computed_with_a_cache_and_without(start_mock, bench, medians):
    report = bench(SMALL, start_mock().url, start_mock("llama.cpp", remembers=0).url)
    assert medians(report, 0)["computed_tokens"] == medians(report, 0)["minimum_tokens"] == 132
    assert medians(report, 1)["computed_tokens"] == 4 * 108
    assert report["ratios"]["computed_tokens"] == 432 / 132


def test_a_server_that_does_not_count_cached_tokens_gets_no_figure(start_mock, bench, medians):
    report = bench(SMALL, start_mock().url, start_mock("bare").url)
    assert medians(report, 1)["computed_tokens"] is None
    assert "computed_tokens" not in report["ratios"]


def test_users_overlap_and_share_exactly_the_document(start_mock, bench):
    mock, all_arrived = start_mock(), threading.Barrier(4, timeout=60)
    mock.before_reply = lambda body: body is mock.requests[0] or all_arrived.wait()
    bench(SMALL + " --repeats 1", mock.url)
    first, *others = [body["prompt"] for body in mock.requests[1:]]
    assert [(len(other), common_length(first, other)) for other in others] == [(108, 100)] * 3


def test_the_time_runs_from_the_first_arrival_to_the_last_token():
    workload = KnowledgeBase(users=3, gap_seconds=0.05, document_tokens=9, answer_tokens=11)
    result = workload.run(ScriptedServer([1000] * 3, token_seconds=100), PromptSource(VOCAB_SIZE, 0))
    assert result.first_token_seconds == pytest.approx([1000] * 3)
    assert 2000.1 <= result.seconds < 3000
