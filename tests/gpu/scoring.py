"""A tiny model's log probabilities on the Triton kernels, against transformers."""

import random
from array import array

import numpy as np

from tests.gpu.rig import load_model, span
from tests.tiny import VOCAB_SIZE, WINDOW, Oracle
from trunkline.plan import StateUse
from trunkline.runner.runner import Runner


def score_past_the_window(folder, kernels, **model_options):
    """Runs a prompt longer than the window, then a token. Returns the runner and each position's error."""
    runner = Runner(load_model(folder, kernels, **model_options), kernels)
    runner.upload = kernels.upload
    runner.allocate(64)
    tokens, found = random.Random(0).choices(range(VOCAB_SIZE), k=WINDOW + 4), []
    for start, end in [(0, WINDOW + 2), (WINDOW + 2, WINDOW + 3)]:
        chunk = span(tokens[:end], range(end), start)
        chunk.state, chunk.score_targets = StateUse(0), array("i", tokens[start + 1 : end + 1])
        found += [score.logprob for score in runner.launch([chunk]).result().span_scores[0]]
    return runner, np.abs(np.array(found) - Oracle(folder).scores(tokens[:1], tokens[1:]))
