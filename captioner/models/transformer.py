"""A plain pre-norm Transformer (Vaswani et al. 2017) over regions or grid cells."""

from dataclasses import dataclass

from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Heads, Rate
from captioner.models.layers import Dropout
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.lookahead import ForwardPredictingDecoder, SecondHead
from captioner.models.layers.transformer import (
    Attend,
    DecoderLayer,
    EncoderLayer,
    FeedForward,
    TransformerDecoder,
    TransformerEncoder,
    xavier_start,
)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    heads: Heads = 8  # of attention; they must divide the width
    encoder_layers: Count = 6  # over the image
    decoder_layers: Count = 6  # in each decoder
    inner_width: Count = 2048  # of the feed-forward blocks
    dropout: Rate = 0.1
    feature_dropout: Rate = 0.5  # after each view's projection
    predict_forward: bool = False  # also predict the word after next, as LBPF does
    second_head: SecondHead = "layer"  # whether p3 takes a second pass of the last layer


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width = settings.width
        shape = sizes.features[self.views[0]], width
        self.projection = projection(*shape, settings.feature_dropout, settings.feature_norm)
        self.encoder = TransformerEncoder(
            _EncoderLayer(settings) for _ in range(settings.encoder_layers)
        )
        self.norm = nn.LayerNorm(width)
        xavier = (2 / (sizes.vocabulary + width)) ** 0.5
        self.embedding = WordEmbedding(sizes, width, std=xavier)
        stack = [_DecoderLayer(settings) for _ in range(settings.decoder_layers)]
        output = nn.Sequential(nn.LayerNorm(width), WordScores(width, sizes.vocabulary))
        parts = self.embedding.forward, stack, output, settings.dropout
        if settings.predict_forward:
            head, norm = settings.second_head, output[0].forward
            self.decoders.append(ForwardPredictingDecoder(sizes, head, *parts, norm=norm))
        else:
            self.decoders.append(TransformerDecoder(*parts))
        xavier_start(self.encoder, self.decoders)

    def encode(self, features: Features) -> Vectors:
        vectors = features[self.views[0]]
        vectors = self.encoder(vectors.with_rows(self.projection(vectors.rows)))
        return vectors.with_rows(self.norm(vectors.rows))


class _EncoderLayer(EncoderLayer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, settings.dropout)
        self.feed_forward = FeedForward(settings.width, settings.inner_width, settings.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(settings.width) for _ in range(2))
        self.dropout = Dropout(settings.dropout)

    def forward(self, rows: Tensor, attend: Attend) -> Tensor:
        rows = rows + self.dropout(attend(self.norms[0](rows)))
        return rows + self.dropout(self.feed_forward(self.norms[1](rows)))


class _DecoderLayer(DecoderLayer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, settings.dropout)
        self.feed_forward = FeedForward(settings.width, settings.inner_width, settings.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(settings.width) for _ in range(3))
        self.dropout = Dropout(settings.dropout)

    def forward(self, rows: Tensor, attend_to_tokens: Attend, attend_to_image: Attend) -> Tensor:
        blocks: list[Attend] = [attend_to_tokens, attend_to_image, self.feed_forward]
        for norm, block in zip(self.norms, blocks, strict=True):
            rows = rows + self.dropout(block(norm(rows)))
        return rows
