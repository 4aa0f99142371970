"""On a CPU, a forward pass is recorded once and then replayed from C++."""

import pytest
import torch

from tests.models.rig import ModelRig, Piece, assert_close, random_tokens
from tests.tiny import FAMILIES, save_tiny
from trunkline.kernels.cpu.backend import CpuKernels

WIRED = [family for family in FAMILIES if family != "gpt2"]


@pytest.mark.parametrize("family", WIRED)
def test_steps_of_any_number_of_sequences_call_no_kernel_from_python(tiny, family, monkeypatch):
    folder, oracle = tiny(family)
    rig, sequences = ModelRig(folder), [random_tokens(40, seed) for seed in range(3)]
    lengths, found = [20, 7, 1], [[], [], []]

    def piece(lane, start, end):
        return Piece(sequences[lane], start, end, source=lane, target=lane, lane=lane)

    def decode(*lanes):
        pieces = [piece(lane, lengths[lane], lengths[lane] + 1) for lane in lanes]
        for lane, logits in zip(lanes, rig.forward(*pieces, wants_logits=True).logits, strict=True):
            found[lane].append(logits)
            lengths[lane] += 1

    rig.forward(*(piece(lane, 0, length) for lane, length in enumerate(lengths)), output_rows=[])
    decode(0)
    monkeypatch.setattr(rig.kernels, "_call", None)
    for lanes in [(0, 1, 2), (2,), (1, 0), *[(2, 1, 0)] * 12]:
        decode(*lanes)
    # Compared only now, which shows that later steps left earlier results alone.
    for tokens, length, logits in zip(sequences, lengths, found, strict=True):
        assert_close(
            torch.stack(logits).log_softmax(dim=1), oracle.logprobs(tokens)[length - len(logits) : length]
        )


def test_more_layers_take_no_more_buffers(tmp_path):
    def buffers(layers):
        rig = ModelRig(save_tiny("llama", tmp_path / f"{layers}", num_hidden_layers=layers))
        rig.forward(Piece(random_tokens(5)))
        return sum(map(len, rig.kernels._recorder._free_buffers.values()))

    assert 0 < buffers(3) == buffers(9)


def test_a_torch_operation_cannot_slip_into_a_recording():
    kernels, frequencies = CpuKernels(torch.float32, 1), torch.ones(4)
    replay = kernels.record(lambda _, positions: [torch.cos(kernels.rotation(positions, frequencies))])
    with pytest.raises(TypeError, match="Placeholder"):
        replay(None, torch.zeros(2, dtype=torch.int32))
    assert kernels.rotation(torch.zeros(1, dtype=torch.int32), frequencies).tolist() == [[1] * 4 + [0] * 4]
