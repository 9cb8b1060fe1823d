"""Words and positions in, and word scores out."""

import math

import torch
from torch import Tensor, nn

from captioner.models.interface import Sizes
from captioner.models.layers.basic import Linear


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


class WordScores(Linear):
    """A decoder's last layer: [rows, width] to [rows, vocabulary]."""

    def set_word_prior(self, log_frequencies: Tensor) -> bool:
        if self.bias is not None:
            self.bias.copy_(log_frequencies)
        return self.bias is not None


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[n] to [n, width], sines and cosines interleaved (Vaswani et al. 2017)."""
    rates = 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
