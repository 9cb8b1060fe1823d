"""Layers that take fewer passes over their rows on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from captioner.models.layers import Dropout
from captioner.models.preprocessing import Standardiser

_LEVELS = 1 << 16


class FastDropout(Dropout):
    """On a CPU, torch draws a whole random number for each element. Here one serves four, and the
    probability is rounded down to a 65,536th."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu or torch.compiler.is_compiling():
            return functional.dropout(input, self.p)
        dropped, count = int(self.p * _LEVELS), input.numel()
        draws = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
        levels = draws.view(torch.int16)[:count].view(input.shape)
        # Comparing straight into floats saves a pass over booleans.
        kept = levels.float().ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
        return input * kept.to(input.dtype)


class FastStandardiser(Standardiser):
    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad or torch.compiler.is_exporting():  # ONNX has no copysign.
            return super().forward(rows)
        roots = rows.abs().sqrt_().copysign_(rows)
        return functional.normalize(roots, out=roots).mul_(rows.shape[1] ** 0.5).sub_(self.mean)
