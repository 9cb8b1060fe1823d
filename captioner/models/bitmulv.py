"""BiTMulV: regions attend to the grid, and two decoders read in opposite directions.

"BiTMulV: Bidirectional-Decoding Based Transformer with Multi-view Visual Representation",
PRCV 2022. Equation numbers are the paper's.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Heads, Rate, Views
from captioner.models.layers import RowWiseBlock
from captioner.models.layers.attention import AttentionOnAttention, MultiHeadAttention
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.lookahead import ForwardPredictingDecoder, SecondHead
from captioner.models.layers.transformer import (
    AddAndNorm,
    Attend,
    DecoderLayer,
    EncoderLayer,
    FeedForward,
    TransformerDecoder,
    TransformerEncoder,
)
from extract.base.settings import require


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    most_views: ClassVar[int] = 2  # the first attends to the second

    views: Views = "both"
    directions: int = 2  # 2 adds the backward decoder
    heads: Heads = 8  # of attention; they must divide the width
    encoder_layers: Count = 6  # over the image
    decoder_layers: Count = 6  # in each decoder
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.1  # on the attention weights
    feature_dropout: Rate = 0.1  # after each view's projection
    orthogonal_start: bool = False  # attended values start as large as the residual
    feed_forward: int = 0  # that block's inner width; the paper's equations have none
    predict_forward: bool = False  # not in the paper, but from LBPF
    second_head: SecondHead = "layer"  # whether p3 takes a second pass of the last layer

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.directions in (1, 2), "directions must be 1 or 2")
        require(self.feed_forward >= 0, "feed_forward must be at least 0")


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width, dropout, norm = settings.width, settings.feature_dropout, settings.feature_norm
        self.projections = nn.ModuleDict(
            {v: projection(sizes.features[v], width, dropout, norm, relu=False) for v in self.views}
        )
        self.encoder = TransformerEncoder(
            _EncoderLayer(settings) for _ in range(settings.encoder_layers)
        )
        self.embedding = WordEmbedding(sizes, width, std=width**-0.5)  # of both decoders
        self.decoders.extend(self._decoder(settings, sizes) for _ in range(settings.directions))

    def encode(self, features: Features) -> Vectors:
        views = [features[v].with_rows(self.projections[v](features[v].rows)) for v in self.views]
        return self.encoder(*views)  # (9); a lone view attends to itself

    def _decoder(self, settings: Settings, sizes: Sizes) -> TransformerDecoder:
        stack = [_DecoderLayer(settings) for _ in range(settings.decoder_layers)]
        output = WordScores(settings.width, sizes.vocabulary)
        parts = self.embedding.forward, stack, output, settings.dropout
        if settings.predict_forward:
            return ForwardPredictingDecoder(sizes, settings.second_head, *parts)
        return TransformerDecoder(*parts)


class _EncoderLayer(EncoderLayer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, settings.attention_dropout)
        self.fusion = _Fusion(settings)
        if settings.orthogonal_start:
            _start_orthogonal(self.attention, self.fusion, gain=4)

    def forward(self, regions: Tensor, attend_to_grid: Attend) -> Tensor:
        attended = attend_to_grid(regions)  # (4) to (6)
        return self.fusion(attended, regions)  # (7), (8)


class _DecoderLayer(DecoderLayer):
    stackable = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, settings.attention_dropout)
        self.add = AddAndNorm(settings.width, settings.dropout)
        self.fusion = _Fusion(settings)
        if settings.orthogonal_start:
            _start_orthogonal(self.image_attention, self.fusion, gain=2)

    def forward(self, rows: Tensor, attend_to_tokens: Attend, attend_to_image: Attend) -> Tensor:
        rows = self.add(rows, attend_to_tokens(rows))  # (10) to (12)
        return self.fusion(attend_to_image(rows), rows)  # (13), (14)


class _Fusion(RowWiseBlock):
    """LayerNorm(Q + AoA(F, Q)), with which encoder and decoder layers both end."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.gate = AttentionOnAttention(settings.width)  # (1) to (3)
        self.add = AddAndNorm(settings.width, settings.dropout)
        self.feed_forward = None
        if settings.feed_forward:
            self.feed_forward = FeedForward(settings.width, settings.feed_forward, settings.dropout)
            self.add_feed_forward = AddAndNorm(settings.width, settings.dropout)

    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        rows = self.add(query, self.gate(attended, query))
        return self.add_feed_forward(rows, self.feed_forward(rows)) if self.feed_forward else rows


def _start_orthogonal(attention: MultiHeadAttention, fusion: _Fusion, gain: float) -> None:
    """Let what is attended to pass whole from the first step, about as large as the residual.

    It crosses three matrices and a half-open gate, which by default leave a few percent of it. A
    short run then grows only a handful of directions, and all but ignores the grid.
    """
    width = attention.query.in_features
    values = attention.key_value.weight.data[width:]
    information = fusion.gate.information_and_gate.weight.data[:width, :width]
    output = attention.get_parameter("output.weight").data
    for matrix, scale in ((values, 1), (output, 1), (information, gain)):
        matrix.copy_(nn.init.orthogonal_(matrix.new_empty(width, width), scale))
