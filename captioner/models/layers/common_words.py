"""Which of the commonest words a caption holds, for heads that predict them from an image."""

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing


class CommonWords(nn.Module):
    columns: Tensor  # [vocabulary]: each token's place among them, or `count` if it has none

    def __init__(self, vocabulary: int, count: int) -> None:
        super().__init__()
        self.count = count
        self.register_buffer("columns", torch.arange(vocabulary).clamp_max(count))

    def set_word_counts(self, counts: Tensor) -> None:
        """`counts` is [vocabulary]. A token that never occurs is not chosen."""
        commonest = counts.argsort(descending=True, stable=True)[: self.count]
        commonest = commonest[counts[commonest] > 0]
        self.columns.fill_(self.count)[commonest] = torch.arange(len(commonest))

    def take(self, values: Tensor) -> Tensor:
        """[vocabulary] to [count], with 0 where there are fewer words than that."""
        return values.new_zeros(self.count + 1).scatter_(0, self.columns, values)[:-1]

    def forward(self, tokens: Tensor, groups: Packing) -> Tensor:
        """[groups, count]: True where a group of `tokens` has that word."""
        columns = groups.pad(self.columns.index_select(0, tokens), self.count)
        present = columns.new_zeros(groups.groups, self.count + 1, dtype=torch.bool)
        return present.scatter_(1, columns, True)[:, :-1]
