"""A head's shape and first weights. These include attention patterns that a short run would learn late."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.sources.config import ModelConfig
from trunkline.sources.shapes import Heads
from trunkline.training.basis import Basis, Vocabulary, normalize
from trunkline.training.head import HeadShape
from trunkline.training.teacher import Sample, Teacher

_FITTED_SAMPLES = 96
_STATE_SIZE = 0.5  # the typical element of the state that features become
_SHARPNESS = 1.3  # of the match between a token and its earlier occurrences


def shape_for(model: ModelConfig) -> HeadShape:
    """A small model is trained briefly and drafts on a CPU, and both favour a narrow MLP."""
    widening = 1.5 if model.hidden_size <= 1024 else 3
    # A row's token reaches its state only through the values, so every head has its own.
    count = max(3, round(model.hidden_size * 2 / 3 / model.heads.dim))
    inner = 64 * math.ceil(model.hidden_size * widening / 64)
    return HeadShape(model.hidden_size, inner, Heads(count, count, model.heads.dim))


def random_weights(shape: HeadShape, device: torch.device) -> dict[str, Tensor]:
    hidden, inner, heads = shape
    generator = torch.Generator().manual_seed(0)

    def random(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).to(device) * (gain / math.sqrt(inputs))

    width = heads.query * heads.dim
    key = random(width, 2 * hidden)
    return {
        "fc": random(hidden, 3 * hidden, _STATE_SIZE),
        "query": key.clone(),  # so that rows start by attending to themselves, and see their own token
        "key": key,
        "value": torch.cat([random(width, hidden), random(width, hidden, 0.1)], dim=1),
        "attended": random(hidden, width, 0.5),
        "gate": random(inner, hidden),
        "up": random(inner, hidden),
        "down": random(hidden, inner, 0.3),
        "output": torch.eye(hidden, device=device) * 0.5,
    }


def add_induction_heads(
    weights: dict[str, Tensor],
    samples: Sequence[Sample],
    basis: Basis,
    vocabulary: Vocabulary,
    teacher: Teacher,
) -> None:
    """Makes a third of the heads find where the current token came before, and propose what followed it.

    A row holds a token, and the features of the token before. So its key can name that earlier token.
    """
    hidden, _, heads = shape_for(teacher.model.config)
    slow = torch.arange(heads.dim).view(2, -1)[:, heads.dim // 8 :].flatten()[: hidden // 4]  # barely rotated
    code = weights["key"][: len(slow), :hidden] * 2**0.5  # any random projection of a token will do

    def whitened(tokens: Tensor) -> Tensor:
        return normalize(teacher.embed(tokens)) @ basis.embeddings.T

    fitted = samples[:_FITTED_SAMPLES]
    features = torch.cat([sample.features[-len(sample.hidden) :] for sample in fitted])
    features = features.to(code) @ basis.features.T
    codes = whitened(torch.cat([sample.tokens[-len(sample.hidden) - 1 : -1] for sample in fitted])) @ code.T
    moments = features.T @ features
    moments.diagonal().add_(0.02 * len(features) + 100)
    weights["fc"][: len(slow)] = torch.linalg.solve(moments, features.T @ codes).T * _STATE_SIZE

    copying = heads.query // 3 * heads.dim
    queries, keys = (weights[name][:copying].view(-1, heads.dim, 2 * hidden) for name in ("query", "key"))
    queries *= 0.1
    queries[:, slow, :hidden] += _SHARPNESS * code
    keys *= 0.1
    keys[:, slow, hidden + torch.arange(len(slow))] += _SHARPNESS
    values = whitened(vocabulary.tokens) @ weights["value"][:copying, :hidden].T
    proposal = basis.logits @ (vocabulary.rows * vocabulary.shares).T @ values
    weights["attended"][:, :copying] = proposal * (0.7 * copying**0.5 / proposal.norm())
