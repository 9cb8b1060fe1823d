import pytest
import torch
from torch import nn
from torch.testing import assert_close

from extract.kernels.convolution import WinogradConvolution


@pytest.mark.parametrize("dilation", [1, 2, (3, 1)])
@pytest.mark.parametrize("size", [(14, 14), (1, 1), (8, 17)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_it_equals_the_direct_convolution(size, dilation, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(5, 3, 3, padding=dilation, dilation=dilation, bias=bias)
    inputs = torch.randn(2, 5, *size)
    assert_close(WinogradConvolution(layer)(inputs), layer(inputs), atol=1e-5, rtol=1e-5)
