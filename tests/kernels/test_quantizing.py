"""Our quantizers' blocks, as the `gguf` package reads them."""

import gguf
import pytest
import torch
import xxhash

from tests.kernels.stored_blocks import dequantized, relative_error
from trunkline.kernels import formats
from trunkline.kernels.cpu.handles import native
from trunkline.kernels.formats import StoredPart
from trunkline.kernels.quantizing import ROUNDING_REVISION, quantized

# What llama-quantize's rounding loses of Gaussian weights.
USUAL_ERRORS = {"Q4_K": 0.0715, "Q5_K": 0.0361, "Q5_0": 0.0427, "Q6_K": 0.0177, "Q8_0": 0.0053}
each_format = pytest.mark.parametrize("format", USUAL_ERRORS)


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return torch.randn(40, 768) * 0.02


def rounded(weights, format):
    return dequantized(quantized(StoredPart.of(weights), format))


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_no_larger_than_usual(weights, format, dtype):
    assert relative_error(rounded(weights.to(dtype), format), weights.to(dtype)) < USUAL_ERRORS[format]


@pytest.mark.parametrize("format", ["Q5_0", "Q8_0"])
def test_small_blocks_beat_plain_rounding_on_heavy_tails_at_any_width(weights, format):
    weights, kind = (weights[:7, :96] * 30).pow(3), gguf.GGMLQuantizationType[format]
    plain = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    assert relative_error(rounded(weights, format), weights) < relative_error(plain, weights)


@each_format
@pytest.mark.parametrize("size", [1e-3, 1e6])
def test_tiny_and_huge_weights_keep_their_precision(weights, format, size):
    assert relative_error(rounded(weights * size, format), weights * size) < max(
        0.015, 1.3 * USUAL_ERRORS[format]
    )


@each_format
def test_zeros_constants_and_rows_of_one_sign(weights, format):
    weights[0], weights[1], weights[2], weights[3], weights[4] = 0, 1e-42, 1e-20, 0.3, -0.3
    weights[5], weights[6], weights[7, 1:] = weights[5].abs() + 1, -weights[6].abs() - 1, 0
    found = rounded(weights, format)
    assert not found[:3].any()
    for row in range(3, 8):
        assert relative_error(found[row], weights[row]) < USUAL_ERRORS[format]


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38, -1e12])
def test_a_weight_that_no_block_can_hold_spoils_its_own_row_visibly(weights, format, value):
    expected = rounded(weights, format)
    weights[0, 300] = value
    found = rounded(weights, format)
    assert not found[0, 300].isfinite()
    assert torch.equal(found[1:], expected[1:])


@each_format
def test_the_bytes_do_not_depend_on_threads_or_slices(weights, format, monkeypatch):
    part = StoredPart.of(weights if format.endswith("K") else weights[:, :96])
    native.set_threads(1)
    expected = quantized(part, format).data
    native.set_threads(3)
    monkeypatch.setattr(formats, "_SLICE_WEIGHTS", 300)
    assert torch.equal(quantized(part, format).data, expected)


def test_the_bytes_are_those_that_stored_caches_were_computed_with():
    """On every processor. When they change, so must the revision."""
    weights = StoredPart.of((torch.arange(8192) ** 3 % 1009 - 504).view(-1, 256) / 4096)
    blocks = b"".join(quantized(weights, format).data.numpy().tobytes() for format in USUAL_ERRORS)
    assert (ROUNDING_REVISION, xxhash.xxh32_hexdigest(blocks)) == (1, "d3b0a138")
