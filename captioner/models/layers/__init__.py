"""Parts that models share, in plain torch. `captioner.models.fast` has their speed-ups."""

from torch import nn


class Linear(nn.Linear):
    """torch's, under a name of our own, so that `speed_up` leaves anybody else's alone."""


class Dropout(nn.Dropout):
    """torch's, likewise."""


class RowWiseBlock(nn.Module):
    """A module whose arguments are all [rows, ...] tensors, and which treats each row alone.

    `torch.compile` takes such a block once. A whole model would be compiled again for every batch,
    since its control flow follows the lengths of the sentences.
    """

    def compile_blocks(self) -> None:
        """In place; the weights keep their names."""
        self.compile(dynamic=True)
