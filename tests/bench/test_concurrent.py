import threading

import pytest

from tests.bench.mock_server import VOCAB_SIZE, ScriptedServer, common_length
from trunkline.bench.concurrent import Concurrent
from trunkline.bench.prompts import PromptSource


def test_requests_overlap_and_share_nothing(start_mock, bench):
    mock, all_arrived = start_mock(), threading.Barrier(4, timeout=60)
    mock.before_reply = lambda body: body is mock.requests[0] or all_arrived.wait()
    bench("concurrent --users 4 --prompt-tokens 20 --output-tokens 3 --repeats 1 --json", mock.url)
    first, *others = [body["prompt"] for body in mock.requests[1:]]
    assert [(len(other), common_length(first, other)) for other in others] == [(20, 0)] * 3


def test_all_output_counts_against_the_time_until_the_last_token():
    server = ScriptedServer([1000] * 3, token_seconds=100)
    (figure,) = Concurrent(users=3, output_tokens=11).run(server, PromptSource(VOCAB_SIZE, 0)).figures()
    assert figure.value == pytest.approx(33 / 2000, rel=0.05)
