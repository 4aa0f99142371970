"""How far rounding moves a GGUF model's predictions, here and in llama.cpp.

llama-perplexity -m MODEL.gguf -f TEXT_FILE -c 512 --chunks 4 --save-all-logits LOGITS_FILE
python -m benchmarks.divergence MODEL.gguf LOGITS_FILE
"""

from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.accuracy import logits_of
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.runner.loading import load_model, read_model_config
from trunkline.runner.machine import available_cores
from trunkline.settings import Settings
from trunkline.sources.opening import open_source

_COMPARED_RANGE = 14  # of log-probabilities below the best. The file clips them at 16.


def read_saved_logits(path: Path) -> tuple[list[list[int]], Tensor]:
    """Each chunk's tokens, and the log-probabilities after those in its second half but the last."""
    length, vocabulary, chunks = map(int, np.fromfile(path, np.int32, 3, offset=8))
    tokens = np.fromfile(path, np.int32, chunks * length, offset=20)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(path, row, offset=20 + tokens.nbytes)
    scores = rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]
    return tokens.reshape(chunks, length).tolist(), torch.from_numpy(scores)


def divergence(exact: Tensor, found: Tensor) -> float:
    """The mean KL divergence, in a form whose terms are all positive, so that rare tokens can be left out."""
    difference = found - exact
    terms = exact.exp() * (difference.expm1() - difference)
    is_compared = exact > exact.amax(dim=1, keepdim=True) - _COMPARED_RANGE
    return float(terms[is_compared].sum() / len(exact))


def _our_scores(path: str, dtype: torch.dtype, variant: str, chunks: list[list[int]]) -> Tensor:
    source, kernels = open_source(path), CpuKernels(dtype, available_cores(), variant)
    model = load_model(Settings(model=path), source, read_model_config(source), kernels)
    logits = [logits_of(model, kernels, tokens)[len(tokens) // 2 : -1] for tokens in chunks]
    return torch.cat(logits).log_softmax(dim=1)


def main(model: str, logits_file: Path) -> None:
    """Prints the KL divergence from the same weights in float32. The model must not add a start token."""
    chunks, theirs = read_saved_logits(logits_file)
    exact = _our_scores(model, torch.float32, next(iter(VARIANTS)), chunks)
    print(f"{'llama.cpp':<14}{divergence(exact, theirs):.5f}")
    for variant in [name for name in VARIANTS if name != "portable"]:
        print(f"{variant:<14}{divergence(exact, _our_scores(model, torch.bfloat16, variant, chunks)):.5f}")


if __name__ == "__main__":
    typer.run(main)
