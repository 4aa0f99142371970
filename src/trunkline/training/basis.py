"""The fixed coordinates that a head learns in, and its vocabulary.

A model's features and embeddings have a few directions that dwarf the rest. Gradient descent would spend
a short run on those alone, so every input is whitened, and so are the logits. Export folds all that into
the weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from trunkline.training.teacher import Sample, Teacher

NORM_EPS = 1e-6
_FEATURE_ROWS = 20_000
_FEATURE_DAMPING = 0.3
_TOKEN_DAMPING = 0.1
_LOGIT_SPREAD = 3.0  # the deviation of the logits that a normalized state gives


class Vocabulary(NamedTuple):
    tokens: Tensor  # ascending
    shares: Tensor  # [tokens, 1]: how much each counts in a statistic
    rows: Tensor  # of the model's own output matrix, less their mean, to which softmax is blind


class Basis(NamedTuple):
    """Each whitens one kind of vector."""

    features: Tensor
    embeddings: Tensor  # once normalized
    logits: Tensor  # rows of the output matrix


def choose_vocabulary(samples: Sequence[Sample], teacher: Teacher) -> Vocabulary:
    """The tokens that were written most. The model's probabilities rank those that were seldom or never."""
    config = teacher.model.config
    # For a small model, the logits are most of a draft's cost, so its head scores fewer tokens.
    size = 8192 if config.hidden_size <= 1024 else 16384 if config.hidden_size <= 2048 else 32000
    written = torch.cat([sample.tokens[-len(sample.hidden) :] for sample in samples])
    counts = written.bincount(minlength=config.vocab_size).to(teacher.device, torch.float32)
    for states in torch.split(_evenly_spaced_rows([sample.hidden for sample in samples], 4096), 128):
        counts += 4 * teacher.logits(states).softmax(dim=1).sum(dim=0)
    tokens = counts.topk(min(size, config.vocab_size)).indices.sort().values
    # The square root lies between equal weights and raw counts, which a few tokens would dominate.
    shares = (counts[tokens, None] + 1).sqrt()
    shares /= shares.sum()
    units = torch.split(torch.eye(config.hidden_size), 128)
    rows = torch.cat([teacher.logits(part)[:, tokens] for part in units])
    rows = (rows - teacher.logits(torch.zeros(1, config.hidden_size))[:, tokens]).T  # a head has no bias
    return Vocabulary(tokens, shares, rows - (shares * rows).sum(dim=0))


def fit_basis(samples: Sequence[Sample], vocabulary: Vocabulary, teacher: Teacher) -> Basis:
    tokens, shares, rows = vocabulary
    # Replies only: the features of a sequence's first tokens can be a thousand times as large.
    features = _evenly_spaced_rows(
        [sample.features[-len(sample.hidden) :] for sample in samples], _FEATURE_ROWS
    )
    return Basis(
        _whitener(features.to(teacher.device, torch.float32) / len(features) ** 0.5, _FEATURE_DAMPING),
        _whitener(normalize(teacher.embed(tokens)) * shares.sqrt(), _TOKEN_DAMPING),
        _whitener(rows * shares.sqrt(), _TOKEN_DAMPING) * _LOGIT_SPREAD / rows.shape[1] ** 0.5,
    )


def normalize(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def _evenly_spaced_rows(parts: list[Tensor], most: int) -> Tensor:
    stride = -(-sum(map(len, parts)) // most)
    return torch.cat([part[index % stride :: stride] for index, part in enumerate(parts)])


def _whitener(rows: Tensor, damping: float) -> Tensor:
    """A matrix that turns the second moments `rows.T @ rows` into nearly the identity."""
    moments = (rows.T @ rows).double()
    scales = (moments.diagonal() + 1e-6 * moments.diagonal().median()).rsqrt()
    identity = torch.eye(len(scales), dtype=moments.dtype, device=moments.device)
    factor = torch.linalg.cholesky(moments * scales * scales[:, None] + damping * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return (inverse * scales).float().contiguous()
