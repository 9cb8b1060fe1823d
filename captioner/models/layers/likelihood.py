"""The negative log-likelihood of tokens, which is a quarter of a small model's step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def token_losses(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """[tokens, vocabulary] and [tokens] to [tokens], in float32."""
    logits = logits.float()  # CUDA's autocast would leave the log-softmax in half precision.
    if logits.is_cpu and logits.requires_grad and not smoothing:
        return _FromSoftmax.apply(logits, targets)
    return functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


class _FromSoftmax(torch.autograd.Function):
    """The gradient is the softmax less the target. torch would take every exponential again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        probs, targets = logits.softmax(1), targets[:, None]
        ctx.save_for_backward(probs, targets)
        # The normaliser, from the likeliest token: a target's own probability may round to 0.
        return logits.amax(1) - logits.gather(1, targets)[:, 0] - probs.amax(1).log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (probs, targets), gradient = ctx.saved_tensors, gradient[:, None]
        return probs.mul_(gradient).scatter_add_(1, targets, -gradient), None
