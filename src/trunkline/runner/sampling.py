"""From logits to tokens and scores. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.interface import Filters, Kernels
from trunkline.plan import SampleRequest
from trunkline.records import MAX_TOP_LOGPROBS, Sampling, Score, Tokens

_FLOAT32 = np.finfo(np.float32)
_JUST_UNDER_ONE = 1 - 2**-24
_LAST_RESORT = -1e30  # a logit that wins only against those that a grammar forbids


class Scores(NamedTuple):
    """Log-probabilities for some rows."""

    chosen: Tensor  # [rows]
    top_tokens: Tensor  # [rows, top]
    top_logprobs: Tensor

    def unpack(self) -> list[Score]:
        columns = zip(self.chosen.tolist(), self.top_tokens.tolist(), self.top_logprobs.tolist(), strict=True)
        return [Score(chosen, list(zip(tokens, top, strict=True))) for chosen, tokens, top in columns]


def score(logprobs: Tensor, tokens: Tensor, top: int) -> Scores:
    chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
    # The order of equals depends on how many are asked for, which must not be left to the rest of the batch.
    top_logprobs, top_tokens = logprobs.topk(min(MAX_TOP_LOGPROBS if top else 0, logprobs.shape[1]), dim=1)
    return Scores(chosen, top_tokens[:, :top], top_logprobs[:, :top])


class Sampler:
    """Each sample brings its own random number, so an answer does not depend on what it is batched with."""

    def __init__(self, kernels: Kernels, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        self._kernels = kernels
        self._upload = upload
        self._previous = torch.zeros(1, dtype=torch.int32, device=kernels.device)

    def resolve(self, tokens: Tensor) -> Tensor:
        """Replaces each awaited token with the token that the previous step sampled."""
        sampled = self._previous[(-1 - tokens).clamp(min=0)].clamp(min=0)
        return torch.where(tokens < 0, sampled, tokens)

    def sample(self, logits: Tensor, samples: Sequence[SampleRequest]) -> tuple[Tensor, Scores | None]:
        """Overwrites `logits`. The scores are of the samples that asked for them, padded to the longest."""
        tops = {
            row: top for row, sample in enumerate(samples) if (top := sample.sampling.logprobs) is not None
        }
        if tops:
            scored_rows = self._upload(np.fromiter(tops, np.int32))
            logprobs = logits[scored_rows].log_softmax(dim=1)
        for row, sample in enumerate(samples):
            if sample.sampling.adjusted:
                self._adjust(logits[row], sample)
            if sample.mask is not None:
                allowed = np.unpackbits(np.frombuffer(sample.mask, np.uint8), count=logits.shape[1])
                logits[row].masked_fill_(self._upload(allowed == 0), -torch.inf)
        tokens = self._previous = self._kernels.sample(logits, self._filters(samples))
        return tokens, score(logprobs, tokens[scored_rows], max(tops.values())) if tops else None

    def _adjust(self, logits: Tensor, sample: SampleRequest) -> None:
        sampling = sample.sampling
        if sampling.bias_arrays:
            tokens, amounts = sampling.bias_arrays
            logits.index_add_(0, self._upload(tokens), self._upload(amounts))
        if sample.history is not None and sampling.penalized:
            self._penalize(logits, sampling, sample.history, sample.prompt_length)
        if sample.tokens_owed > 0 and (stops := sampling.stop_array) is not None:
            logits.index_fill_(0, self._upload(stops[stops < len(logits)]).long(), _LAST_RESORT)

    def _penalize(self, logits: Tensor, sampling: Sampling, tokens: Tokens, prompt_length: int) -> None:
        window = sampling.penalty_window
        recent = tokens[-window:] if window else tokens
        history = self.resolve(self._upload(np.array(recent, np.int32))).long()
        if sampling.repetition_penalty != 1:
            seen, penalty = logits[history], sampling.repetition_penalty
            penalized = torch.where(seen > 0, seen / penalty, seen * penalty)
            logits.scatter_(0, history, penalized.clamp(float(_FLOAT32.min), float(_FLOAT32.max)))
        counted = history if window else history[prompt_length:]
        counts = torch.zeros_like(logits).index_add_(0, counted, logits.new_ones(len(counted)))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * counts.sign()

    def _filters(self, samples: Sequence[SampleRequest]) -> Filters | None:
        if not any(sample.sampling.temperature for sample in samples):
            return None
        rows = [
            (
                how.temperature,
                min(how.top_k, 2**30),
                how.top_p,
                how.min_p,
                min(sample.uniform, _JUST_UNDER_ONE),
            )
            for sample in samples
            for how in [sample.sampling]
        ]
        return Filters(*self._upload(np.array(rows, np.float32).T.copy()))
