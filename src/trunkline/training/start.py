"""A head's shape and first weights. They hold two circuits that a short run would be slow to find."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.models.config import ModelConfig
from trunkline.training.basis import Basis, Vocabulary, normalize
from trunkline.training.head import Shape
from trunkline.training.teacher import Sample, Teacher

_FITTED_SAMPLES = 96
_STATE_SIZE = 0.5


def shape_for(model: ModelConfig) -> Shape:
    """A small model is trained briefly and drafts on a CPU, and both favour a narrow MLP."""
    widening = 1.5 if model.hidden_size <= 1024 else 3
    return Shape(model.hidden_size, 64 * round(model.hidden_size * widening / 64 + 0.25), model.heads)


def random_weights(shape: Shape, device: torch.device) -> dict[str, Tensor]:
    hidden, inner, heads = shape
    generator = torch.Generator().manual_seed(0)

    def random(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).to(device) * gain / inputs**0.5

    # A row's token reaches its state only through attention, so rows start by attending to themselves.
    key = random(heads.key_value * heads.dim, 2 * hidden)
    query = key.view(heads.key_value, heads.dim, -1).repeat_interleave(heads.query // heads.key_value, dim=0)
    return {
        "fc": random(hidden, 3 * hidden, _STATE_SIZE),
        "query": query.flatten(0, 1),
        "key": key,
        "value": random(heads.key_value * heads.dim, 2 * hidden),
        "attended": random(hidden, heads.query * heads.dim, 0.5),
        "gate": random(inner, hidden),
        "up": random(inner, hidden),
        "down": random(hidden, inner, 0.3),
        "output": torch.eye(hidden, device=device) * 0.5,
    }


def plant_copying(
    weights: dict[str, Tensor],
    samples: Sequence[Sample],
    basis: Basis,
    vocabulary: Vocabulary,
    teacher: Teacher,
) -> None:
    """Makes the first key head find where the current token came before, and propose what followed it.

    A row holds a token, and the features of the token before. So its key can name that earlier token.
    """
    hidden, _, heads = shape_for(teacher.model.config)
    group = heads.query // heads.key_value
    slow = torch.arange(heads.dim).view(2, -1)[:, heads.dim // 8 :].flatten()[: hidden // 4]  # under RoPE
    code = weights["key"][: len(slow), :hidden] * 2**0.5  # any random projection of a token will do

    def whitened(tokens: Tensor) -> Tensor:
        return normalize(teacher.embed(tokens)) @ basis.embeddings.T

    fitted = samples[:_FITTED_SAMPLES]
    features = (
        torch.cat([sample.features[-len(sample.hidden) :] for sample in fitted]).to(code) @ basis.features.T
    )
    codes = whitened(torch.cat([sample.tokens[-len(sample.hidden) - 1 : -1] for sample in fitted])) @ code.T
    moments = features.T @ features
    moments.diagonal().add_(0.02 * len(features) + 100)
    weights["fc"][: len(slow)] = torch.linalg.solve(moments, features.T @ codes).T * _STATE_SIZE

    keys, values = weights["key"][: heads.dim], weights["value"][: heads.dim]
    queries = weights["query"].view(heads.query, heads.dim, -1)[:group]
    keys *= 0.1
    keys[slow, hidden + torch.arange(len(slow))] += 1.3
    queries *= 0.1
    queries[:, slow, :hidden] += 1.3 * code
    values[:, :hidden] *= 2**0.5
    values[:, hidden:] *= 0.1
    carried = whitened(vocabulary.tokens) @ values[:, :hidden].T
    proposal = basis.logits @ (vocabulary.rows * vocabulary.shares).T @ carried
    proposal *= 0.7 * heads.dim**0.5 / group / proposal.norm()
    weights["attended"][:, : group * heads.dim] = proposal.repeat(1, group)
