"""A plain pre-norm Transformer (Vaswani et al. 2017) over regions or grid cells."""

from dataclasses import dataclass

from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Vectors
from captioner.models.interface import CaptionModel, Count, ModelSettings, Rate, Sizes
from captioner.models.layers.dropout import Dropout
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.forward_predicting import ForwardPredictingDecoder, SecondHead
from captioner.models.layers.transformer_decoder import (
    Attend,
    DecoderLayer,
    FeedForward,
    TransformerDecoder,
    xavier_start,
)
from captioner.models.layers.transformer_encoder import EncoderLayer, TransformerEncoder
from extract.base.settings import require


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    heads: Count = 8  # of attention; they must divide the width
    encoder_layers: Count = 6  # over the image
    decoder_layers: Count = 6  # in each decoder
    inner_width: Count = 2048  # of the feed-forward blocks
    dropout: Rate = 0.1
    feature_dropout: Rate = 0.5  # after each view's projection
    predict_forward: bool = False  # also predict the word after next, as LBPF does
    second_head: SecondHead = "layer"  # whether p3 takes a second pass of the last layer

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % self.heads == 0, "heads must divide the width")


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
        self.embedding = WordEmbedding(sizes, width, std=(2 / (sizes.vocabulary + width)) ** 0.5)
        layers = [_DecoderLayer(settings) for _ in range(settings.decoder_layers)]
        output = nn.Sequential(nn.LayerNorm(width), WordScores(width, sizes.vocabulary))
        parts = self.embedding.forward, layers, output, settings.dropout
        self.decoders.append(
            ForwardPredictingDecoder(
                *parts,
                ahead=WordScores(width, sizes.vocabulary),
                norm=output[0].forward,
                second_head=settings.second_head,
            )
            if settings.predict_forward
            else TransformerDecoder(*parts)
        )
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

    def forward(self, words: Tensor, attend_to_words: Attend, attend_to_image: Attend) -> Tensor:
        blocks: list[Attend] = [attend_to_words, attend_to_image, self.feed_forward]
        for norm, block in zip(self.norms, blocks, strict=True):
            words = words + self.dropout(block(norm(words)))
        return words
