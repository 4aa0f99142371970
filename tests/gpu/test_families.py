"""Each family on the Triton kernels, against transformers. Unlike on a CPU, activations may be 16 bits."""

import random
from array import array

import numpy as np
import pytest
import torch

from tests.gpu.rig import (
    DTYPES,
    HAS_CARD,
    cuda_kernels,
    load_model,
    needs_triton,
    span,
    widen_interpreted_tiles,
)
from tests.tiny import FAMILIES, VOCAB_SIZE, WINDOW, Oracle, save_tiny
from trunkline.kernels.interface import StateUpdate
from trunkline.plan import StateUse
from trunkline.runner.cuda.graphs import FixedBatches
from trunkline.runner.layout import lay_out
from trunkline.runner.runner import Runner

pytestmark = needs_triton
# The interpreter's time goes with layers and heads. Two layers still hold one of each kind.
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}
OVERRIDES = {
    "gemma3": {"sliding_window_pattern": 2},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_5": {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "gpt2": {"num_attention_heads": 1, "num_key_value_heads": None},
}
MEAN_ERROR = {torch.float32: 5e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


@pytest.mark.parametrize("dtype", DTYPES if HAS_CARD else [torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_past_the_window_then_a_token(family, dtype, tmp_path, monkeypatch):
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_tiny(family, tmp_path, **SMALL | OVERRIDES.get(family, {})), cuda_kernels(dtype)
    runner = Runner(load_model(folder, kernels), kernels)
    runner.upload = kernels.upload
    runner.allocate(64)
    tokens, found = random.Random(0).choices(range(VOCAB_SIZE), k=WINDOW + 4), []
    for start, end in [(0, WINDOW + 2), (WINDOW + 2, WINDOW + 3)]:
        chunk = span(tokens[:end], range(end), start)
        chunk.state, chunk.score_targets = StateUse(0), array("i", tokens[start + 1 : end + 1])
        found += [score.logprob for score in runner.launch([chunk]).result().span_scores[0]]
    errors = np.abs(np.array(found) - Oracle(folder).scores(tokens[:1], tokens[1:]))
    assert errors.mean() < MEAN_ERROR[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about padding rows
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_padded_batch_advances_sequence_state(family, tmp_path, monkeypatch):
    """What a CUDA graph replays for a model with windows or recurrent layers, without the graph."""
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_tiny(family, tmp_path, **SMALL | OVERRIDES[family]), cuda_kernels(torch.float32)
    runner = Runner(load_model(folder, kernels), kernels)
    runner.upload, runner.state_slots = kernels.upload, 3
    runner.allocate(64)
    model, fixed, oracle = runner.model, FixedBatches(runner.model, kernels, 64), Oracle(folder)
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
        found = model.logits(model.forward(batch).hidden[:3]).log_softmax(dim=1).cpu()
        model.state.finish_step(updates)
        expected = torch.stack([oracle.logprobs(tokens)[position] for tokens in sequences])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    prefill = fixed.load(lay_out(spans(0, 2), 1), [StateUpdate(2 * at, 2, 0, at, at) for at in range(3)])
    assert (prefill is None) == (family == "qwen3_5")
