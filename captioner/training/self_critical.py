"""The second stage: raise the CIDEr-D of the model's own sentences (Rennie et al. 2017)."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from captioner.data.features import Features
from captioner.data.sentences import Sentences
from captioner.decoding import DecodeSettings
from captioner.decoding.ensemble import Ensembles, encode
from captioner.decoding.generation import search_all
from captioner.decoding.ranking import AsWords
from captioner.decoding.sampling import SamplesThenGreedy
from captioner.metrics.cider import CiderD
from captioner.metrics.endings import BAD_ENDINGS
from captioner.models import CaptionModel
from captioner.recipes.settings import SelfCriticalSettings
from captioner.text.directions import Direction, TokenIds
from captioner.text.vocabulary import END, Vocabulary
from captioner.training.loss import MicroBatch

Drawn = dict[Direction, list[list[TokenIds]]]  # [image][sentence], in reading order


class Reward:
    """CIDEr-D on words' ids. The end token counts, or stopping in mid-phrase would pay."""

    def __init__(self, references: Mapping[str, list[TokenIds]], cider: CiderD[int]) -> None:
        self._references, self._cider = references, cider

    def __call__(self, keys: Sequence[str], sentences: Sequence[Sequence[TokenIds]]) -> list[float]:
        """Of each image's sentences, flat. A backward one too is given in reading order."""
        ended = [[(*words, END) for words in image] for image in sentences]
        return self._cider.score_batch(ended, [self._references[key] for key in keys]).tolist()


class SelfCritical:
    def __init__(
        self,
        settings: SelfCriticalSettings,
        reward: Reward,
        vocabulary: Vocabulary,
        max_words: int,
        capture: bool = False,
        as_words: AsWords = list,
    ) -> None:
        """`as_words` turns the model's ids into those of `vocabulary`, which the reward reads."""
        self._as_words = as_words
        self.dropout, self._settings, self._reward = settings.dropout, settings, reward
        self._bad_endings = set(vocabulary.encode(w for w in BAD_ENDINGS if w in vocabulary))
        self._search = (SamplesThenGreedy if settings.baseline == "greedy" else DecodeSettings)(
            method="beam" if settings.baseline == "beam" else "sample",
            beam=settings.samples,
            samples=settings.samples,
            max_words=max_words,
            lookahead=0,  # the policy is the distribution that the model trains on
            capture=capture,
        )

    def sentence_count(self, key: str) -> int:
        return self._settings.samples

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        ensembles = encode([model.eval() if model.training else model], features)
        device = ensembles["forward"].device
        drawn, greedy = _draw(ensembles, self._search), {}
        if self._settings.baseline == "greedy":
            greedy = {name: [[image.pop()] for image in by] for name, by in drawn.items()}
        # At the length limit the end token is forced, not drawn, so it is left out.
        limit = self._search.max_words
        sentences = {
            name: Sentences.of(by, model.special, name, device, limit) for name, by in drawn.items()
        }
        flat = self._as_words([ids for by in drawn.values() for image in by for ids in image])
        sums: dict[str, float] = {
            "sentences": len(flat),
            "words": sum(map(len, flat)),
            "bad_endings": sum(words[-1] in self._bad_endings for words in flat if words),
        }

        @functools.cache
        def advantages() -> dict[Direction, Tensor]:
            rewards = self._rewards(keys, [*drawn.values(), *greedy.values()])
            own, others = rewards[: len(drawn)], rewards[len(drawn) :] or rewards
            sums["reward"] = sum(map(sum, chain.from_iterable(own)))
            gains = [
                [gain for pair in zip(*both, strict=True) for gain in self._gains(*pair)]
                for both in zip(own, others, strict=True)
            ]
            sent = torch.tensor([*chain(*gains)])
            sent = sent.pin_memory() if device.type == "cuda" else sent  # or the copy may wait
            parts = sent.to(device, non_blocking=True).split([*map(len, gains)])
            return dict(zip(drawn, parts, strict=True))

        return MicroBatch(
            features,
            sentences,
            advantages,
            by_sentence=self._settings.average == "sentences",
            auxiliary_weight=self._settings.auxiliary_weight,
            sums=sums,
        )

    def _rewards(
        self, keys: Sequence[str], searches: list[list[list[TokenIds]]]
    ) -> list[list[list[float]]]:
        """[search][image][sentence]. One call scores them all, and reads the references once."""
        by_image = list(zip(*searches, strict=True))
        scores = iter(self._reward(keys, [self._as_words([*chain(*image)]) for image in by_image]))
        rewards = [[[*islice(scores, len(found))] for found in image] for image in by_image]
        return [list(search) for search in zip(*rewards, strict=True)]

    def _gains(self, rewards: list[float], baseline: list[float]) -> list[float]:
        """One image's. The baseline is the mean of its greedy sentence, or of these same ones."""
        if self._settings.baseline == "others":
            return [own - (sum(baseline) - own) / (len(baseline) - 1) for own in rewards]
        return [own - sum(baseline) / len(baseline) for own in rewards]


def _draw(ensembles: Ensembles, settings: DecodeSettings) -> Drawn:
    found = search_all(ensembles, settings)
    if not all(map(all, found.values())):
        raise FloatingPointError
    return {name: [[h.ids for h in image] for image in by] for name, by in found.items()}
