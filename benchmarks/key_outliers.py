"""Copies a bfloat16 Llama GGUF file, and gives its keys outlier channels without changing its function.

python -m benchmarks.key_outliers MODEL.gguf COPY.gguf 64
"""

import shutil
from pathlib import Path

import gguf
import torch
import typer

_CHANNELS = [6, 7]  # of each head. RoPE turns these two together.


def main(model: Path, copy: Path, factor: float) -> None:
    """Multiplies two channels of every key by `factor`, and divides the queries'. A power of two is exact."""
    shutil.copy(model, copy)
    reader = gguf.GGUFReader(copy, "r+")
    head_dim = reader.fields["llama.rope.dimension_count"].contents()
    for tensor in reader.tensors:
        if tensor.name.endswith((".attn_k.weight", ".attn_q.weight")):
            heads = (
                torch.from_numpy(tensor.data).view(torch.bfloat16).view(-1, head_dim, int(tensor.shape[0]))
            )
            heads[:, _CHANNELS] *= factor if ".attn_k." in tensor.name else 1 / factor
    reader.data.flush()


if __name__ == "__main__":
    typer.run(main)
