"""Parts that models share, in plain torch. `captioner.models.fast` has their speed-ups."""

from .attention import (
    AdditiveAttention as AdditiveAttention,
    AdditiveSource as AdditiveSource,
    AttentionOnAttention as AttentionOnAttention,
    KeysValues as KeysValues,
    MultiHeadAttention as MultiHeadAttention,
)
from .basic import Dropout as Dropout, Linear as Linear
from .common_words import CommonWords as CommonWords
from .compiling import RowWiseBlock as RowWiseBlock
from .embedding import WordEmbedding as WordEmbedding, WordScores as WordScores
from .features import projection as projection, rectified as rectified
from .lstm import (
    Context as Context,
    LstmCell as LstmCell,
    LstmDecoder as LstmDecoder,
    LstmUpdate as LstmUpdate,
)
from .recurrent_decoder import Recurrence as Recurrence
from .top_down import TopDownDecoder as TopDownDecoder, TopDownMemory as TopDownMemory
from .transformer import (
    AddAndNorm as AddAndNorm,
    Attend as Attend,
    EncoderLayer as EncoderLayer,
    FeedForward as FeedForward,
    TransformerEncoder as TransformerEncoder,
    xavier_start as xavier_start,
)
from .transformer_decoder import (
    DecoderLayer as DecoderLayer,
    TransformerDecoder as TransformerDecoder,
)
