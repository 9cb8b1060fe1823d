"""What self-critical training raises. The score that picks a checkpoint is in validation.py."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from captioner.data.features import Features
from captioner.metrics.cider import CiderD
from captioner.text.codec import Codec, Lexicon
from captioner.text.vocabulary import TokenIds


class Samples(NamedTuple):
    """A batch of images, and the sentences drawn for each."""

    keys: Sequence[str]
    references: Sequence[Sequence[str]]  # [image][caption], as they were written
    features: Features
    ids: Sequence[Sequence[TokenIds]]  # [image][sentence], in reading order
    codec: Codec

    def texts(self) -> list[list[str]]:
        return [[*map(self.codec.decode, image)] for image in self.ids]


Reward = Callable[[Samples], Sequence[float]]  # a number for each sentence, image after image


class CiderReward:
    """CIDEr-D. The end token counts, or stopping in mid-phrase would pay."""

    def __init__(
        self, lexicon: Lexicon, references: Mapping[str, list[TokenIds]], cider: CiderD[int]
    ) -> None:
        """`references` are by key, in the lexicon's ids, so that no step tokenizes them again."""
        self._lexicon, self._references, self._cider = lexicon, references, cider

    def __call__(self, samples: Samples) -> list[float]:
        end = self._lexicon.vocabulary.special.end
        ended = [[(*ids, end) for ids in self._lexicon.as_words(image)] for image in samples.ids]
        return self._cider.score_batch(ended, [self._references[k] for k in samples.keys]).tolist()
