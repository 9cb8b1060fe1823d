import copy

import pytest
import timm
import torch
from torch import fx, nn
from torch.testing import assert_close

from extract.kernels.convolution import gains_by_winograd, pack_convolutions
from extract.networks.inference import fold_batch_norm


class Tangled(nn.Module):
    """Results that are read twice, a number added, and one layer called three ways."""

    def __init__(self):
        super().__init__()
        self.convolution, self.relu = nn.Conv2d(3, 3, 3, padding=1), nn.ReLU()

    def forward(self, pixels):
        shared = self.convolution(pixels)
        shifted = self.relu(self.convolution(self.relu(shared)) + 0.1)
        return self.relu(self.convolution(shifted) + pixels) + shared


@pytest.mark.parametrize("side", [8, 24])  # too few pixels for Winograd's method, and enough
@torch.no_grad()
def test_a_wide_layer_gives_the_same_by_either_method(side, monkeypatch):
    monkeypatch.setattr("extract.kernels.torch_private.plain_products_are_slow", lambda: False)
    torch.manual_seed(0)
    plain, pixels = (
        nn.Sequential(nn.Conv2d(128, 130, 3, padding=1), nn.ReLU()),
        torch.randn(1, 128, side, side),
    )
    packed = pack_convolutions(fx.symbolic_trace(copy.deepcopy(plain)))
    assert gains_by_winograd(plain[0], pixels) == (side == 24)
    assert_close(packed(pixels), plain(pixels), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["tangled", "test_resnet", "test_efficientnet", "test_convnext"])
@torch.no_grad()
def test_a_packed_network_gives_the_same_at_any_size(name):
    torch.manual_seed(0)
    if name == "tangled":
        plain = fx.symbolic_trace(Tangled())
    else:
        plain = timm.create_model(name, num_classes=0, global_pool="").eval()
        for module in plain.modules():
            if isinstance(module, nn.BatchNorm2d):
                nn.init.uniform_(module.weight, 0.5, 1)  # Some start at 0, and would hide a branch.
    packed = pack_convolutions(fold_batch_norm(copy.deepcopy(plain)))
    for shape in [(2, 3, 64, 64), (1, 3, 96, 32)]:
        pixels = torch.randn(shape)
        assert_close(packed(pixels), plain(pixels), atol=1e-4, rtol=1e-4)
