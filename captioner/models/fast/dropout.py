"""Dropout from fewer random numbers."""

import torch
from torch import Tensor
from torch.nn import functional

from captioner.models.layers import Dropout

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
