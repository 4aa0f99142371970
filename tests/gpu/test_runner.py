"""A tiny model through the Triton kernels, driven by spans, against transformers."""

import random
from array import array

import numpy as np
import pytest
import torch
import triton

from tests.gpu.rig import (
    HAS_CARD,
    cuda_kernels,
    load_model,
    needs_card,
    needs_triton,
    span,
    varied_steps,
    widen_interpreted_tiles,
)
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny_llama
from trunkline.plan import SampleRequest, awaited_token
from trunkline.records import Sampling
from trunkline.runner.cuda.graphs import FixedBatches
from trunkline.runner.cuda.runner import CudaRunner
from trunkline.runner.layout import lay_out
from trunkline.runner.runner import Runner

pytestmark = needs_triton
GREEDY = SampleRequest(Sampling(1, temperature=0, logprobs=2), 0.0)
SLOTS = 40_000 if HAS_CARD else 400


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # cuDNN takes this head size. The interpreter's time goes with the number of heads.
    heads = {} if HAS_CARD else {"num_attention_heads": 2, "num_key_value_heads": 1}
    return save_tiny_llama(tmp_path_factory.mktemp("model"), head_dim=64, **heads)


@pytest.fixture(autouse=True)
def _quicker(monkeypatch):
    widen_interpreted_tiles(monkeypatch)


def open_runner(folder, dtype):
    kernels = cuda_kernels(dtype)
    runner = (CudaRunner if HAS_CARD else Runner)(load_model(folder, kernels), kernels)
    runner.allocate(SLOTS)
    runner.pools[0].fill_(torch.nan)
    return runner


@pytest.fixture(scope="module")
def runner(folder):
    return open_runner(folder, torch.float32)


@pytest.fixture(scope="module")
def bfloat16_runner(folder):
    return open_runner(folder, torch.bfloat16)


def result_of(outputs):
    while not outputs.ready():
        pass
    return outputs.result()


def tokens_of(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def branches(count):
    """A document, and questions on it, each as (tokens, slots)."""
    document = tokens_of(70), list(range(140, 0, -2))
    return document, [
        (document[0] + tokens_of(1 + at % 3, at), document[1] + [150 + 3 * at + i for i in range(1 + at % 3)])
        for at in range(count)
    ]


def test_questions_on_a_shared_document(runner, folder):
    document, questions = branches(4)
    runner.launch([span(*document)])
    result = result_of(runner.launch([span(*question, 70, [GREEDY]) for question in questions]))
    for index, (tokens, _) in enumerate(questions):
        best = Oracle(folder).logprobs(tokens)[-1].max(dim=0)
        assert result.tokens[index] == best.indices
        assert result.sample_scores[index].logprob == pytest.approx(best.values.item(), abs=1e-3)


@pytest.mark.parametrize("temperature", [0, 1e-4, 2])
def test_a_stop_token_that_must_wait_is_sampled_only_if_no_other_is_allowed(runner, temperature):
    how = Sampling(9, temperature, 5, 0.9, logit_bias={7: 100.0}, stop_tokens=frozenset([7]), min_tokens=3)
    masks = [np.packbits(np.isin(range(VOCAB_SIZE), allowed)).tobytes() for allowed in ([7, 8], [7])]
    samples = [SampleRequest(how, 0.5, mask=mask, tokens_owed=owed) for owed in (1, 0) for mask in masks]
    assert result_of(runner.launch([span([3], [1], 0, samples)])).tokens == [8, 7, 7, 7]


def test_a_padded_batch_gives_the_same_rows(runner):
    """What a CUDA graph replays, without the graph."""
    document, questions = branches(5)
    runner.launch([span(*document)])
    layout = lay_out([span(*question, 70, [GREEDY]) for question in questions], 1)
    expected = Runner._forward(runner, layout).hidden
    fixed = FixedBatches(runner.model, runner.kernels, SLOTS)
    before = runner.pools[0].clone()
    batch = fixed.batches[fixed.load(layout)]
    assert len(batch.tokens) > layout.rows
    torch.testing.assert_close(
        runner.model.forward(batch).hidden[layout.output_rows], expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(runner.pools[0], before, atol=1e-4, rtol=0, equal_nan=True)


def test_a_step_that_overflows_the_fixed_table_is_refused(runner):
    endless = span([0] * (2**20 + SLOTS), np.zeros(2**20 + SLOTS), 2**20 + SLOTS - 1)
    assert FixedBatches(runner.model, runner.kernels, SLOTS).load(lay_out([endless], 1)) is None


@needs_card
@pytest.mark.parametrize("requests", [1, 3, 40, 256])
def test_steps_launched_ahead_await_their_tokens(runner, folder, requests):
    document, questions = branches(requests)
    runner.launch([span(*document)])
    steps = [runner.launch([span(*question, 70, [GREEDY]) for question in questions])]
    for step in range(1, 5):
        spans = []
        for at, (tokens, slots) in enumerate(questions):
            slots = [*slots, *range(2000 + 8 * at, 2000 + 8 * at + step)]
            spans.append(span(tokens + [awaited_token(at)] * step, slots, len(slots) - 1, [GREEDY]))
        steps.append(runner.launch(spans))
    results, oracle = list(map(result_of, steps)), Oracle(folder)
    for at, (tokens, _) in enumerate(questions):
        expected = oracle.scores(tokens, [result.tokens[at] for result in results])
        assert [result.sample_scores[at].logprob for result in results] == pytest.approx(expected, abs=1e-3)


@needs_card
def test_bfloat16_errs_no_more_than_twice_transformers(bfloat16_runner, folder):
    """The second chunk is long enough for cuDNN, and the third short enough for a graph."""
    tokens, found = tokens_of(5401), []
    for start, end in [(0, 2100), (2100, 5300), (5300, 5400)]:
        chunk = span(tokens[:end], range(end), start)
        chunk.score_targets = array("i", tokens[start + 1 : end + 1])
        found += [score.logprob for score in result_of(bfloat16_runner.launch([chunk])).span_scores[0]]
    exact = np.array(Oracle(folder).scores(tokens[:1], tokens[1:]))
    theirs = np.array(Oracle(folder, torch.bfloat16).scores(tokens[:1], tokens[1:]))
    assert np.abs(found - exact).mean() <= 2 * np.abs(theirs - exact).mean()


@needs_card
def test_no_step_compiles_or_waits_for_the_card(bfloat16_runner, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = [bfloat16_runner.launch(spans) for spans in varied_steps(60)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(result_of(step).tokens) for step in steps] == [
        sum(len(one.samples) for one in step.spans) for step in steps
    ]
    assert compiled == []
