"""`torch.compile`, on the parts of a model that gain by it.

A whole model would be compiled again for every batch, since its control flow follows the lengths
of the sentences. Its row-wise blocks see only packed rows, so each is compiled once.
"""

from torch import nn


class RowWiseBlock(nn.Module):
    """A module whose arguments are all [rows, ...] tensors, and which treats each row alone."""

    def compile_blocks(self) -> None:
        """In place; the weights keep their names."""
        self.compile(dynamic=True)
