"""The network on torch and torchvision alone, with batch norm folded into the convolutions."""

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torchvision.ops import roi_pool

from extract.kernels.convolution import pack_convolutions
from extract.networks.weights import Tensors
from extract.regions.visual_genome import proposals
from extract.regions.visual_genome.checkpoint import ANCHORS_KEY, RPN_HEAD, STAGES, Checkpoint

_NORM_EPSILON = 1e-5


class NativeNetwork(nn.Module):
    """Boxes are in pixels of the network's input."""

    def __init__(self, checkpoint: Checkpoint, limit: int, device: torch.device) -> None:
        super().__init__()
        tensors = checkpoint.tensors
        res2, res3, res4, res5 = (stage[:2] for stage in STAGES)
        self.backbone = nn.Sequential(
            _convolution(tensors, "backbone.stem.conv1", stride=2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, ceil_mode=True),  # Caffe's pooling: no padding, rounded up.
            _stage(tensors, *res2),
            _stage(tensors, *res3, stride=2),
            _stage(tensors, *res4, stride=2),
        )
        self.rpn = _convolution(tensors, RPN_HEAD + "conv")
        self.objectness = _convolution(tensors, RPN_HEAD + "objectness_logits")
        self.deltas = _convolution(tensors, RPN_HEAD + "anchor_deltas")
        self.res5 = _stage(tensors, *res5, dilation=2)
        self._anchors = tensors[ANCHORS_KEY].to(device)
        self._caffe_rules = checkpoint.layout.caffe_rules
        self._limit = limit
        pack_convolutions(self.to(device))

    def feature_map(self, pixels: Tensor) -> Tensor:
        """[1, 3, H, W] to res4, [1, 1024, h, w]."""
        return self.backbone(_channels_last(pixels))

    def propose(self, res4: Tensor, size: proposals.Size, scale: float) -> tuple[Tensor, Tensor]:
        """Boxes [P, 4] and their objectness [P], best first."""
        hidden = self.rpn(res4).relu_()
        outputs = proposals.by_anchor(self._anchors, self.objectness(hidden), self.deltas(hidden))
        if self._caffe_rules:
            return proposals.caffe_proposals(*outputs, size, scale, self._limit)
        return proposals.detectron2_proposals(*outputs, size, self._limit)

    def describe(self, res4: Tensor, boxes: Tensor) -> Tensor:
        """[n, 4] to features [n, 2048]."""
        pooled = roi_pool(res4, [boxes], 14, 1 / proposals.STRIDE)  # [n, 1024, 14, 14]
        return self.res5(_channels_last(pooled)).mean(dim=(2, 3))


class _Bottleneck(nn.Module):
    """Unlike torchvision's, it strides in the first 1x1 convolution."""

    def __init__(self, tensors: Tensors, name: str, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = _convolution(tensors, f"{name}.conv1", stride=stride)
        self.conv2 = _convolution(tensors, f"{name}.conv2", dilation=dilation)
        self.conv3 = _convolution(tensors, f"{name}.conv3")
        self.shortcut: nn.Module = nn.Identity()
        if f"{name}.shortcut.weight" in tensors:
            self.shortcut = _convolution(tensors, f"{name}.shortcut", stride=stride)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.conv3(self.conv2(self.conv1(inputs).relu_()).relu_())
        return outputs.add_(self.shortcut(inputs)).relu_()


def _stage(
    tensors: Tensors, name: str, blocks: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    strides = [stride] + [1] * (blocks - 1)
    return nn.Sequential(
        *(_Bottleneck(tensors, f"{name}.{i}", step, dilation) for i, step in enumerate(strides))
    )


def _convolution(tensors: Tensors, name: str, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    if bias is None:
        gain, shift = tensors[f"{name}.norm.weight"], tensors[f"{name}.norm.bias"]
        mean, var = tensors[f"{name}.norm.running_mean"], tensors[f"{name}.norm.running_var"]
        weight, bias = fuse_conv_bn_weights(weight, None, mean, var, _NORM_EPSILON, gain, shift)
    outputs, inputs, kernel, _ = weight.shape
    padding = dilation * (kernel // 2)
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, device="meta")
    layer.weight = nn.Parameter(_channels_last(weight.detach()), requires_grad=False)
    layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
