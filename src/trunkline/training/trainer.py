"""Trains a head to match the model's distribution at each step of a draft."""

from collections.abc import Iterator, Sequence
from functools import partial
from random import Random

import torch
from torch import Tensor

from trunkline.errors import EngineError
from trunkline.training.basis import Basis, choose_vocabulary, fit_basis
from trunkline.training.head import TrainableHead, TrainingRows
from trunkline.training.initialization import add_induction_heads, random_weights, shape_for
from trunkline.training.muon import muon_step
from trunkline.training.products import DifferentiableLinear
from trunkline.training.teacher import Sample, Teacher

STEPS = 3
_LEARNING_RATE = 0.035
# From then on, gradient noise limits progress, so the learning rate falls as a power of the update count.
_DECAY_AFTER_UPDATES = 60
_DECAY_POWER = 0.35
_WARMUP_UPDATES = 8
_COOLDOWN_SHARE = 0.8  # of the training time, over which the rate falls to nothing
_BLOCKS = 3  # that Muon cuts a square matrix into
_STEP_WEIGHT = 0.8  # of each draft step, against the one before
_TEMPERATURE = 0.7  # a draft is right only if it is the model's first choice, so that one counts for more
_REGRESSION_WEIGHT = 1.0
_SCORED_SHARE = 4  # an update scores one in this many tokens of the draft vocabulary
_ROWS_AT_ONCE = 256


class Trainer:
    batch_tokens = 1536

    def __init__(self, teacher: Teacher, samples: Sequence[Sample], saved: dict[str, Tensor]) -> None:
        """The output matrix is the model's own and is not trained, so each run can choose its tokens anew."""
        self._teacher = teacher
        self.shape = shape_for(teacher.model.config)
        vocabulary = choose_vocabulary(samples, teacher)
        if saved:
            self.basis = Basis(**_saved_group(saved, "basis", teacher.device))
            self.weights = _saved_group(saved, "weights", teacher.device)
            self._momenta = _saved_group(saved, "momenta", teacher.device)
        else:
            self.basis = fit_basis(samples, vocabulary, teacher)
            self.weights = random_weights(self.shape, teacher.device)
            add_induction_heads(self.weights, samples, self.basis, vocabulary, teacher)
            self._momenta = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        for weight in self.weights.values():
            weight.requires_grad_()
        self.vocabulary = vocabulary.tokens
        linear = partial(DifferentiableLinear, teacher.kernels)
        self.logits = linear(vocabulary.rows @ self.basis.logits.T)
        self._ideal_output = linear(self.basis.logits.inverse().T / _TEMPERATURE)
        self._whiteners = linear(self.basis.features.T), linear(self.basis.embeddings)
        self._updates = int(saved.get("updates", 0))

    def state(self) -> dict[str, Tensor]:
        parts = {"basis": self.basis._asdict(), "weights": self.weights, "momenta": self._momenta}
        tensors = {f"{name}.{key}": tensor for name, part in parts.items() for key, tensor in part.items()}
        return tensors | {"updates": torch.tensor(self._updates)}

    def update(self, batch: Sequence[Sample], share_left: float) -> tuple[int, float]:
        """One update. Returns the tokens drafted from, and the share whose first step was right."""
        rows = TrainingRows.of(batch, self._teacher.device)
        batch_loss = _BatchLoss(self._ideal_output(rows.hidden), self.logits, self.vocabulary)
        right = self._head().draft(rows, STEPS, batch_loss.add_step)
        loss = torch.stack(batch_loss.losses).sum() / self.batch_tokens
        if not loss.isfinite():
            raise EngineError("training met a value that is not finite; the last saved state is kept")
        torch.autograd.backward(loss)
        self._updates += 1
        rate = _LEARNING_RATE * min(self._updates / _WARMUP_UPDATES, share_left / _COOLDOWN_SHARE, 1)
        rate *= min(_DECAY_AFTER_UPDATES / self._updates, 1) ** _DECAY_POWER
        for name, weight in self.weights.items():
            muon_step(weight, self._momenta[name], rate, self.shape.hidden // _BLOCKS)
        return len(right), (right > 0).float().mean().item()

    @torch.no_grad()
    def accepted_tokens(self, samples: Sequence[Sample]) -> list[list[int]]:
        """For each token of each reply, how many tokens of the draft that follows it would be accepted."""

        def choose(outputs: Tensor, _: Tensor) -> Tensor:
            return self.vocabulary[self.logits(outputs).argmax(dim=1)]

        head = self._head()
        return [
            head.draft(TrainingRows.of([each], self._teacher.device), STEPS, choose).tolist()
            for each in samples
        ]

    def _head(self) -> TrainableHead:
        return TrainableHead(self.weights, self.shape.heads, self._teacher, self._whiteners)


class _BatchLoss:
    """One batch's loss: cross-entropy with the model's distribution, plus distance from its final state.

    Only the tokens that the model finds likeliest in this batch are scored. The distance keeps the rest low.
    """

    def __init__(self, ideal: Tensor, logits: DifferentiableLinear, vocabulary: Tensor) -> None:
        probs = [logits(part).softmax(dim=1) for part in torch.split(ideal, _ROWS_AT_ONCE)]
        totals = torch.stack([part.sum(dim=0) for part in probs]).sum(dim=0)
        scored = totals.topk(max(len(totals) // _SCORED_SHARE, min(len(totals), 1024))).indices.sort().values
        self._probs = torch.cat([part.index_select(1, scored) for part in probs])
        self._probs /= self._probs.sum(dim=1, keepdim=True) + 1e-20
        self._ideal = ideal
        self._logits = DifferentiableLinear(logits.kernels, logits.weight[scored])
        self._tokens = vocabulary[scored]
        self.losses: list[Tensor] = []  # for each step, a surrogate that has the same gradient as the loss

    def add_step(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Returns the drafted tokens. Bypassing autograd here saves several passes over the logits."""
        with torch.no_grad():
            logits = self._logits(outputs)
            errors = logits.softmax(dim=1).sub_(self._probs[rows])
            gradient = self._logits.input_gradient(errors)
            gradient += (outputs - self._ideal[rows]) * (2 * _REGRESSION_WEIGHT / outputs.shape[1])
        step = len(self.losses)
        self.losses.append((outputs * gradient).sum() * _STEP_WEIGHT**step)
        return self._tokens[logits.max(dim=1).indices]


def batches(samples: Sequence[Sample], tokens: int, random: Random) -> Iterator[list[Sample]]:
    """Endless, and shuffled on each pass. A prompt token costs about a quarter of a reply token."""
    batch, size = [], 0
    while True:
        for sample in random.sample(samples, len(samples)):
            batch.append(sample)
            size += max(len(sample.hidden), len(sample.tokens) // 4)
            if size >= tokens:
                yield batch
                batch, size = [], 0


def _saved_group(saved: dict[str, Tensor], name: str, device: torch.device) -> dict[str, Tensor]:
    keys = [key for key in saved if key.startswith(f"{name}.")]
    return {key.removeprefix(f"{name}."): saved[key].to(device, copy=True) for key in keys}
