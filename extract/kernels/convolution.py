"""Faster convolutions on a CPU.

Weights are laid out for the kernel once, not at every call. In a traced network, the kernel also
does the addition and the ReLU that follow, while their input is still in the cache. Wide 3x3
layers use Winograd's method instead.
"""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from extract.kernels import torch_private

_TILE, _WINDOW = 4, 6  # outputs, and the inputs that they see, along one side
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity


def pack_convolutions(network: nn.Module) -> nn.Module:
    """In place, for inference, on a network that is already on its device."""
    if not torch_private.has_onednn():
        return network
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.weight.device.type == "cpu":
            plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
            if plain_padding:
                layer.forward = _PackedForward(layer)  # type: ignore[assignment]
    if isinstance(network, fx.GraphModule):
        _fuse_relus(network)
    return network


class _PackedForward:
    """The layer itself stays, since some networks read its attributes."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._layer = layer
        self._geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self._packed: Tensor | None = None
        self._winograd: WinogradConvolution | None = None

    def __call__(self, inputs: Tensor, relu: bool = False, added: Tensor | None = None) -> Tensor:
        layer = self._layer
        if torch.is_autocast_enabled("cpu"):
            return _finished(nn.Conv2d.forward(layer, inputs), relu, added)
        if gains_by_winograd(layer, inputs) and not torch_private.plain_products_are_slow():
            self._winograd = self._winograd or WinogradConvolution(layer)
            return _finished(self._winograd(inputs), relu, added)
        if self._packed is None:
            self._packed = torch_private.pack_convolution(
                layer.weight, self._geometry, inputs.shape
            )
        return torch_private.convolution(
            inputs, self._packed, layer.bias, self._geometry, relu, added
        )


def _finished(outputs: Tensor, relu: bool, added: Tensor | None) -> Tensor:
    outputs = outputs if added is None else outputs + added
    return outputs.relu_() if relu else outputs


def _fuse_relus(network: fx.GraphModule) -> None:
    """Convolution, perhaps an addition, ReLU: one call, where nothing else reads in between."""

    def layer_of(node: object) -> nn.Module | None:
        is_layer = isinstance(node, fx.Node) and node.op == "call_module"
        return network.get_submodule(node.target) if is_layer else None  # type: ignore[attr-defined]

    graph = network.graph
    for node in list(graph.nodes):
        if type(layer_of(node)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for relu in [node for node in graph.nodes if type(layer_of(node)) is nn.ReLU]:
        chain, added = [relu.args[0]], None
        if chain[0].target is operator.add:
            first, added = chain[0].args
            chain.append(first)
        packed = isinstance(getattr(layer_of(chain[-1]), "forward", None), _PackedForward)
        if packed and isinstance(added, fx.Node | None) and all(len(n.users) == 1 for n in chain):
            relu.target, relu.args = chain[-1].target, (*chain[-1].args, True, added)
            for node in chain:
                graph.erase_node(node)
    network.recompile()


def gains_by_winograd(layer: nn.Conv2d, inputs: Tensor) -> bool:
    """With few channels the transforms cost too much; with few pixels, the larger weights."""
    plain = (layer.kernel_size, layer.stride, layer.groups) == ((3, 3), (1, 1), 1)
    pixels, channels = inputs[:, 0].numel(), min(layer.in_channels, layer.out_channels)
    return plain and layer.padding == layer.dilation and channels >= 128 and pixels >= 512


class WinogradConvolution(nn.Module):
    """For a 3x3 layer of stride 1 that keeps the size, with a quarter of the multiplications.

    F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
    GPU libraries choose such methods by themselves; torch's CPU kernels do not.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        on_inputs, on_kernels, on_outputs = (torch.kron(m, m).float() for m in _transforms())
        self._on_inputs, self._on_outputs = on_inputs, on_outputs  # [36, 36], [16, 36]
        kernels = layer.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        self._kernels = (on_kernels @ kernels).view(36, layer.in_channels, layer.out_channels)
        self._bias = layer.bias.detach() if layer.bias is not None else torch.zeros(())
        self._dilation = layer.dilation

    def forward(self, inputs: Tensor) -> Tensor:
        """[B, in, H, W] to [B, out, H, W], channels last."""
        batch, channels, height, width = inputs.shape
        # A dilated convolution is a plain one on each of several interleaved pictures.
        down, across = self._dilation
        rows, columns = -(-height // (_TILE * down)), -(-width // (_TILE * across))
        below, right = (rows * _TILE + 1) * down - height, (columns * _TILE + 1) * across - width
        pixels = inputs.permute(0, 2, 3, 1)
        padded = functional.pad(pixels, (0, 0, across, right, down, below))
        pictures = padded.unflatten(2, (-1, across)).unflatten(1, (-1, down))
        # [B, rows, down, columns, across, in, 6, 6]
        windows = pictures.unfold(1, _WINDOW, _TILE).unfold(3, _WINDOW, _TILE)
        windows = windows.permute(6, 7, 0, 1, 2, 3, 4, 5).reshape(_WINDOW**2, -1)
        products = (self._on_inputs @ windows).unflatten(1, (-1, channels)) @ self._kernels
        tiles = self._on_outputs @ products.flatten(1)
        tiles = tiles.view(_TILE, _TILE, batch, rows, down, columns, across, -1)
        outputs = tiles.permute(2, 3, 0, 4, 5, 1, 6, 7).flatten(4, 6).flatten(1, 3)
        return (outputs[:, :height, :width] + self._bias).permute(0, 3, 1, 2)


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """For inputs [6, 6], kernels [6, 3] and outputs [4, 6], by Toom-Cook interpolation."""

    def evaluation(terms: int) -> Tensor:
        powers = torch.vander(torch.tensor(_POINTS, dtype=torch.float64), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    transforms = evaluation(_WINDOW).inverse().T, evaluation(3), evaluation(_TILE).T
    return transforms[0].contiguous(), transforms[1].contiguous(), transforms[2].contiguous()
