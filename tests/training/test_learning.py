import pytest
import torch

from trunkline.kernels.cpu.backend import CpuKernels
from trunkline.training.muon import orthogonalized
from trunkline.training.products import DifferentiableLinear
from trunkline.training.report import summarize


def test_our_kernels_give_torchs_gradients():
    torch.manual_seed(0)
    x, weight, slope = torch.randn(37, 50), torch.randn(21, 50), torch.randn(37, 21)
    inputs = x.requires_grad_(), weight.requires_grad_()
    ours = DifferentiableLinear(CpuKernels(torch.float32, 1), weight)(x)
    expected = torch.autograd.grad(x @ weight.T, inputs, slope)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, slope), expected)


def test_an_update_keeps_the_gradients_directions_at_about_unit_size():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(16, 40), full_matrices=False)
    update = orthogonalized(left * torch.logspace(-4, -5.5, 16) @ right)
    torch.testing.assert_close(left.T @ update @ right.T, 0.95 * torch.eye(16), atol=0.3, rtol=0)


def test_acceptance_length_counts_only_the_drafts_that_decoding_would_start():
    # Drafts start at tokens 0, 3 and 4 of the first reply, and at 0 of the second.
    report = summarize([[3, 2, 1, 0, 1, 0], [0]], steps=3)
    assert report.acceptance_length == 7 / 4
    assert report.accuracy == pytest.approx([4 / 7, 2 / 4, 1 / 2])
