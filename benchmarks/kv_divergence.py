"""How far int8 KV moves a GGUF model's predictions, here and in llama.cpp.

run="llama-perplexity -f TEXT_FILE -c 512 --chunks 4 -fa on"
$run -m MODEL.gguf --save-all-logits F16_LOGITS
$run -m OTHER.gguf -ctk q8_0 -ctv q8_0 --save-all-logits LOGITS
python -m benchmarks.kv_divergence MODEL.gguf F16_LOGITS OTHER.gguf LOGITS [OTHER.gguf LOGITS ...]

Each OTHER.gguf computes the same function as MODEL.gguf: it is that file, or a copy from `key_outliers`.
"""

from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks.accuracy import logits_of
from benchmarks.divergence import divergence, read_saved_logits
from trunkline.kernels.cpu.backend import CpuKernels
from trunkline.runner.loading import load_model, read_model_config
from trunkline.runner.machine import available_cores
from trunkline.settings import Settings
from trunkline.sources.opening import open_source


def _our_scores(settings: Settings, dtype: torch.dtype, threads: int, chunks: list[list[int]]) -> Tensor:
    source, kernels = open_source(settings.model), CpuKernels(dtype, threads)
    model = load_model(settings, source, read_model_config(source), kernels)
    logits = [logits_of(model, kernels, tokens)[len(tokens) // 2 : -1] for tokens in chunks]
    return torch.cat(logits).log_softmax(dim=1)


def main(model: str, f16_logits: Path, others: list[str], threads: int = available_cores()) -> None:
    """Prints each run's KL divergence from float32, and from the same engine's run with 16-bit KV."""
    torch.set_num_threads(1)
    chunks, theirs_16_bit = read_saved_logits(f16_logits)
    exact = _our_scores(Settings(model=model), torch.float32, threads, chunks)
    ours_16_bit = _our_scores(Settings(model=model), torch.bfloat16, threads, chunks)

    def report(name: str, scores: Tensor, own_16_bit: Tensor) -> None:
        print(
            f"{name:<60}{divergence(exact, scores):14.6f}{divergence(own_16_bit, scores):14.6f}", flush=True
        )

    print(f"{'':<60}{'from float32':>14}{'from 16 bits':>14}")
    report("llama.cpp, f16", theirs_16_bit, theirs_16_bit)
    report("Trunkline, bfloat16", ours_16_bit, ours_16_bit)
    for other, logits_file in zip(others[::2], others[1::2], strict=True):
        name, settings = Path(other).name, Settings(model=other, kv_cache_dtype="int8")
        report(f"llama.cpp, q8_0, {name}", read_saved_logits(Path(logits_file))[1], theirs_16_bit)
        report(
            f"Trunkline, int8, {name}", _our_scores(settings, torch.bfloat16, threads, chunks), ours_16_bit
        )


if __name__ == "__main__":
    typer.run(main)
