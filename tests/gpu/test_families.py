"""Each family on the Triton kernels, against transformers. Unlike on a CPU, activations may be 16 bits."""

import random
from array import array

import numpy as np
import pytest
import torch

from tests.gpu.rig import (
    DTYPES,
    HAS_CARD,
    card_only,
    cuda_kernels,
    load_model,
    needs_triton,
    save_small,
    span,
    widen_interpreted_tiles,
)
from tests.gpu.scoring import score_past_the_window
from tests.tiny import FAMILIES, VOCAB_SIZE, WINDOW, Oracle
from trunkline.kernels.interface import StateUpdate
from trunkline.plan import SampleRequest, StateUse
from trunkline.records import Sampling
from trunkline.runner.cuda.graphs import FixedBatches
from trunkline.runner.layout import lay_out
from trunkline.runner.runner import Runner

pytestmark = needs_triton
# Other tests launch the same variants of every kernel as these.
COVERED = {"llama", "mistral", "mistral_window", "qwen2", "qwen3", "qwen3_moe", "qwen3_5"}
MEAN_ERROR = {torch.float32: 5e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


@pytest.mark.parametrize("dtype", DTYPES if HAS_CARD else [torch.float16], ids=str)
@pytest.mark.parametrize("family", [card_only(name) if name in COVERED else name for name in FAMILIES])
def test_a_prompt_past_the_window_then_a_token(family, dtype, tmp_path, monkeypatch):
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_small(family, tmp_path), cuda_kernels(dtype)
    runner, errors = score_past_the_window(folder, kernels)
    if runner.model.config.experts and dtype != torch.float32:  # rounding may send a row to another expert
        errors = np.sort(errors)[:-1]
    assert errors.mean() < MEAN_ERROR[dtype]


def test_layers_that_share_kv_run_only_the_rows_that_are_wanted(tmp_path, monkeypatch):
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_small("gemma4_small", tmp_path), cuda_kernels(torch.float32)
    runner = Runner(load_model(folder, kernels), kernels)
    runner.upload = kernels.upload
    runner.allocate(64)
    tokens = random.Random(0).choices(range(VOCAB_SIZE), k=WINDOW + 2)
    prompt = span(tokens, range(len(tokens)), 0, [SampleRequest(Sampling(1, temperature=0, logprobs=0), 0.0)])
    prompt.state, prompt.score_targets = StateUse(0), array("i", tokens[1:3])
    result, oracle = runner.launch([prompt]).result(), Oracle(folder)
    found = [score.logprob for score in (*result.span_scores[0], result.sample_scores[0])]
    expected = [*oracle.scores(tokens[:1], tokens[1:3]), oracle.logprobs(tokens)[-1].max().item()]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about padding rows
@pytest.mark.parametrize("family", ["gemma4_small", "qwen3_5", "nemotron_h"])
def test_a_padded_batch_advances_sequence_state(family, tmp_path, monkeypatch):
    """What a CUDA graph replays for a model with windows or recurrent layers, without the graph."""
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_small(family, tmp_path), cuda_kernels(torch.float32)
    runner = Runner(load_model(folder, kernels), kernels)
    runner.upload, runner.state_slots = kernels.upload, 3
    runner.allocate(64)
    model, oracle = runner.model, Oracle(folder)
    fixed = FixedBatches(model, kernels, 64, aux_layers=(model.config.layers,))  # as a multi-token head asks
    sequences = [random.Random(seed).choices(range(VOCAB_SIZE), k=4) for seed in range(3)]

    def spans(start, end):
        made = [span(tokens[:end], range(8 * at, 8 * at + end), start) for at, tokens in enumerate(sequences)]
        for at, each in enumerate(made):
            each.state = StateUse(at)
        return made

    runner.launch(spans(0, 2))
    for position in (2, 3):
        updates = [StateUpdate(at, 1, position, at, at) for at in range(3)]
        batch = fixed.batches[fixed.load(lay_out(spans(position, position + 1), 1), updates)]
        assert len(batch.tokens) == 4
        hidden, features, _ = model.forward(batch)
        torch.testing.assert_close(model._norm(features[:3]), hidden[:3], atol=1e-4, rtol=0)
        found = model.logits(hidden[:3]).log_softmax(dim=1).cpu()
        model.state.finish_step(updates)
        expected = torch.stack([oracle.logprobs(tokens)[position] for tokens in sequences])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    prefill = fixed.load(lay_out(spans(0, 2), 1), [StateUpdate(2 * at, 2, 0, at, at) for at in range(3)])
    assert (prefill is None) == bool(model.state.recurrent)
