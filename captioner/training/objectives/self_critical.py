"""The second stage: raise the reward of the model's own sentences (Rennie et al. 2017)."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from captioner.data.features import Features
from captioner.decoding.ensemble import Ensembles, encode
from captioner.decoding.generation import search_all
from captioner.decoding.search import SamplesThenGreedy
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.diversity import BAD_ENDINGS
from captioner.models import CaptionModel
from captioner.recipes.settings import SelfCriticalSettings
from captioner.text.codec import Lexicon
from captioner.text.vocabulary import Direction, TokenIds
from captioner.training.objectives.loss import MicroBatch
from captioner.training.rewards import Reward, Samples

Drawn = dict[Direction, list[list[TokenIds]]]  # [image][sentence], in reading order


class SelfCritical:
    def __init__(
        self,
        settings: SelfCriticalSettings,
        decode: DecodeSettings,
        reward: Reward,
        lexicon: Lexicon,
        references: Mapping[str, Sequence[str]],
    ) -> None:
        """Of `decode` it takes the length, and whether to capture the search."""
        self.dropout, self._settings, self._reward = settings.dropout, settings, reward
        self._lexicon, self._references, words = lexicon, references, lexicon.vocabulary
        self._bad_endings = set(words.encode(word for word in BAD_ENDINGS if word in words))
        self._search = (SamplesThenGreedy if settings.baseline == "greedy" else DecodeSettings)(
            method="beam" if settings.baseline == "beam" else "sample",
            beam=settings.samples,
            samples=settings.samples,
            max_words=decode.max_words,
            lookahead=0,  # the policy is the distribution that the model trains on
            capture=decode.capture,
        )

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
        sentences = {name: ensembles[name].packed(by, limit) for name, by in drawn.items()}
        flat = self._lexicon.as_words([*chain(*chain(*drawn.values()))])
        sums: dict[str, float] = {
            "sentences": len(flat),
            "words": sum(map(len, flat)),
            "bad_endings": sum(words[-1] in self._bad_endings for words in flat if words),
        }

        @functools.cache
        def advantages() -> dict[Direction, Tensor]:
            rewards = self._rewards(keys, features, [*drawn.values(), *greedy.values()])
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
        self, keys: Sequence[str], features: Features, searches: list[list[list[TokenIds]]]
    ) -> list[list[list[float]]]:
        """[search][image][sentence]. One call scores them all, and reads the references once."""
        by_image = list(zip(*searches, strict=True))
        references = [self._references.get(key, ()) for key in keys]
        ids = [[*chain(*image)] for image in by_image]
        scores = iter(self._reward(Samples(keys, references, features, ids, self._lexicon.codec)))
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
