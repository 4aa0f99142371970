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
from trunkline.plan import StateUse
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
