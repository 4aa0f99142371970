"""The types without kernels, against the `gguf` package's reading of them."""

import pytest
import torch

from tests.kernels.stored_blocks import dequantized, random_blocks, relative_error
from trunkline.kernels import codebooks, formats
from trunkline.kernels.widening import WIDENED_FORMATS, widened

# What each becomes, and the most error that this may add.
EXPECTED = {
    "TQ1_0": ("Q2_K", 0),
    "TQ2_0": ("Q2_K", 0),
    "IQ1_S": ("Q4_K", 0.001),
    "IQ3_S": ("Q4_K", 0.001),
    "IQ1_M": ("Q6_K", 0.006),
    "IQ3_XXS": ("Q6_K", 0.006),
    "NVFP4": ("Q6_K", 0.006),
    "IQ2_XXS": ("Q6_K", 0.01),
    "IQ2_XS": ("Q6_K", 0.01),
    "IQ2_S": ("Q6_K", 0.01),
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(formats, "_SLICE_WEIGHTS", 16 * 512)


@pytest.mark.parametrize("format", codebooks.DECODERS)
def test_our_decoders_give_exactly_what_the_package_does(format):
    part = random_blocks(format, 41, 512)
    assert torch.equal(part.decode(), dequantized(part))


@pytest.mark.parametrize("format", WIDENED_FORMATS)
def test_widening_adds_under_one_percent(format):
    part, (wider_format, most_error) = random_blocks(format, 41, 512), EXPECTED[format]
    wider = widened(part, exact=False)
    assert wider.format == wider_format
    assert relative_error(dequantized(wider), dequantized(part)) <= most_error


@pytest.mark.parametrize("format", WIDENED_FORMATS)
def test_exact_widening_changes_no_weight(format):
    part = random_blocks(format, 41, 512)
    wider = widened(part, exact=True)
    assert wider.format == ("Q2_K" if format.startswith("TQ") else "float32")
    assert torch.equal(wider.decode(), dequantized(part))


def test_rows_too_narrow_for_a_k_type():
    part = random_blocks("NVFP4", 5, 192)
    wider = widened(part, exact=False)
    assert wider.format == "Q8_0"
    assert relative_error(dequantized(wider), dequantized(part)) < 0.006


@pytest.mark.parametrize("format", ["TQ2_0", "IQ1_S", "IQ2_S", "IQ3_S"])
def test_a_block_of_zeros_stays_zero(format):
    part = random_blocks(format, 2, 256)
    part.data[0] = 0
    assert not dequantized(widened(part, exact=False))[0].any()


def test_the_files_pages_are_let_go_once():
    drops = []
    wider = widened(random_blocks("IQ2_S", 41, 512)._replace(drop_pages=lambda: drops.append(1)), exact=False)
    assert (drops, wider.drop_pages) == ([1], None)
