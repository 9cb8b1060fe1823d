"""Words and positions in; word scores, and bags of words, out."""

import math

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing
from captioner.models.interface import Sizes
from captioner.models.layers import Dropout, Linear


class WordEmbedding(nn.Module):
    """A learned table, or one of GloVe's width followed by a projection."""

    def __init__(self, sizes: Sizes, width: int, std: float = 1.0) -> None:
        super().__init__()
        self.table = nn.Embedding(sizes.vocabulary, sizes.word_vectors or width)
        self.projection: nn.Module = nn.Identity()
        if sizes.word_vectors:
            self.projection = projection = Linear(sizes.word_vectors, width)
            nn.init.normal_(projection.weight, std=std / math.sqrt(sizes.word_vectors))
            nn.init.zeros_(projection.bias)
        else:
            nn.init.normal_(self.table.weight, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.projection(self.table(tokens))

    def set_word_vectors(self, ids: Tensor, vectors: Tensor) -> None:
        self.table.weight[ids] = vectors


def rectified_embedding(sizes: Sizes, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(WordEmbedding(sizes, width), nn.ReLU(), Dropout(dropout))


class WordScores(Linear):
    """A decoder's last layer: [rows, width] to [rows, vocabulary]."""

    def set_word_prior(self, log_frequencies: Tensor) -> bool:
        if self.bias is not None:
            self.bias.copy_(log_frequencies)
        return self.bias is not None


class CommonWords(nn.Module):
    """Which of the commonest words a caption holds, for heads that predict them from an image."""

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


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[n] to [n, width], sines and cosines interleaved (Vaswani et al. 2017)."""
    rates = 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
