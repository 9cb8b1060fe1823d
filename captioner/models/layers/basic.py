"""Two of torch's layers under names of our own, so that `speed_up` leaves anybody else's alone."""

from torch import nn


class Linear(nn.Linear):
    pass


class Dropout(nn.Dropout):
    pass
