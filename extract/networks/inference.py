"""Making a network fast and repeatable for inference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from extract.settings import Precision


def normalised(images: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    """Bytes [B, H, W, 3] to [B, 3, H, W], channels last."""
    statistics = torch.tensor([mean, std], device=images.device)
    return images.float().div_(255).sub_(statistics[0]).div_(statistics[1]).permute(0, 3, 1, 2)


def fold_batch_norm(network: nn.Module) -> nn.Module:
    """Merge each batch norm into the convolution before it, and lay weights out channels last."""
    network.eval()
    if any(type(module) is nn.BatchNorm2d for module in network.modules()):
        from torch.fx.experimental.optimization import fuse  # slow to import

        with suppress(torch.fx.proxy.TraceError):  # It then runs unfolded, a little slower.
            network = fuse(network, inplace=True)
    return network.to(memory_format=torch.channels_last)


@contextmanager
def seeded_initialisation() -> Iterator[None]:
    """Networks built inside get the same random weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def at_precision(
    network: Callable[..., Any], device: torch.device, precision: Precision
) -> Callable[..., Any]:
    """The network under autocast, giving float32 results: a tensor, or a list of them."""
    if precision in ("float32", "tf32"):
        return network

    def reduced(*inputs: torch.Tensor) -> Any:
        with torch.autocast(device.type, getattr(torch, precision)):
            output = network(*inputs)
        return output.float() if torch.is_tensor(output) else [part.float() for part in output]

    return reduced


@contextmanager
def exact_inference(precision: Precision = "float32") -> Iterator[None]:
    """No gradients, and TF32 only on request: a GPU's convolutions would use it by default."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul

    def choose(*precisions: str) -> None:
        # By torch's older switches too: while the two kinds disagree, `cudnn.flags()` raises.
        cudnn.allow_tf32, _, matmul.allow_tf32 = (value == "tf32" for value in precisions)
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, matmul.fp32_precision = precisions

    previous = [kind.fp32_precision for kind in (cudnn.conv, cudnn.rnn, matmul)]
    choose(*["tf32" if precision == "tf32" else "ieee"] * 3)
    try:
        with torch.inference_mode():
            yield
    finally:
        choose(*previous)
