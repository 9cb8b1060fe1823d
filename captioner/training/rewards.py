"""What self-critical training raises. The score that picks a checkpoint is in validation.py."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from captioner.data.features import Features
from captioner.metrics.bleu import bleu_from_statistics, bleu_statistics
from captioner.metrics.cider import CiderD
from captioner.metrics.coco_objects import objects_in
from captioner.metrics.ngram_index import NgramIndex
from captioner.metrics.outside import OutsideFunction
from captioner.names.lists import pooled_by_siglip
from captioner.runs import Run
from captioner.text.codec import Codec, Lexicon
from captioner.text.encoded import EncodedCaptions
from captioner.text.languages import is_english
from captioner.text.vocabulary import TokenIds
from captioner.training.corpus import Corpus
from extract.base.errors import SettingsError
from extract.base.plugins import names_a_file
from extract.base.settings import parse_mix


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
        words = _as_words(samples, self._lexicon, self._references)
        return self._cider.score_batch(*words).tolist()


def bleu_reward(
    lexicon: Lexicon, references: Mapping[str, list[TokenIds]], samples: Samples
) -> list[float]:
    """Each sentence's own BLEU-4, of the same words as `CiderReward`."""
    images = zip(*_as_words(samples, lexicon, references), strict=True)
    encoded, _ = EncodedCaptions.of([one, *theirs] for own, theirs in images for one in own)
    return bleu_from_statistics(bleu_statistics(NgramIndex(encoded)))[:, -1].tolist()


def invented_penalty(samples: Samples) -> list[float]:
    """Minus the number of mentions of COCO's objects that no reference names, as CHAIR counts."""
    rewards: list[float] = []
    for references, texts in zip(samples.references, samples.texts(), strict=True):
        present = {found for text in references for _, found in objects_in(text)}
        absent = {t: sum(found not in present for _, found in objects_in(t)) for t in {*texts}}
        rewards += [-absent[text] for text in texts]
    return rewards


def agreement_reward(run: Run, device: torch.device) -> Reward:
    """The cosine between SigLIP's vector of a sentence and its image's pooled vector."""
    from extract.networks.text_tower import TextTower, unit_length

    if not (pooled_view := pooled_by_siglip(run.record.views)):
        raise SettingsError("scst.reward: agreement needs a model that reads a view from SigLIP")
    tower = TextTower.of_view(run.record.views[pooled_view], device)

    def reward(samples: Samples) -> list[float]:
        pooled = samples.features[pooled_view].pooled
        assert pooled is not None
        images = unit_length(pooled.cpu().numpy()).repeat([*map(len, samples.ids)], axis=0)
        return (unit_length(tower([*chain(*samples.texts())])) * images).sum(axis=1).tolist()

    return reward


class RewardMix:
    """The weighted sum that `scst.reward` names. A fault in it is found before any stage trains."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self._run, self._weights = run, parse_mix(run.settings.scst.reward, "scst.reward")
        self._parts: dict[str, Reward] = {"invented": invented_penalty}
        if "invented" in self._weights and not is_english(language := run.settings.data.language):
            raise SettingsError(f"scst.reward: invented knows English only, not {language}")
        for name in self._weights:
            if names_a_file(name):
                self._parts[name] = partial(_outside, OutsideFunction(name, "reward"))
            elif name == "agreement":
                self._parts[name] = agreement_reward(run, device)
            elif name not in ("cider", "bleu", "invented"):
                raise SettingsError(
                    f"scst.reward: no reward is called {name!r}; "
                    "choose from cider, bleu, invented, agreement, or name a .py file"
                )

    def against(self, corpus: Corpus) -> Reward:
        """With the tables of n-grams, which are large, and so wait for their stage."""
        lexicon, weights = self._run.lexicon, self._weights.items()
        references = corpus.by_key(corpus.references(lexicon))
        parts: dict[str, Reward] = {"bleu": partial(bleu_reward, lexicon, references)} | self._parts
        parts["cider"] = CiderReward(lexicon, references, self._run.cider)
        return lambda samples: np.sum(
            [np.multiply(weight, parts[name](samples)) for name, weight in weights], axis=0
        ).tolist()


def _as_words(
    samples: Samples, lexicon: Lexicon, references: Mapping[str, list[TokenIds]]
) -> tuple[list[list[TokenIds]], list[list[TokenIds]]]:
    """Each image's sentences, with the end token; and its references."""
    end = lexicon.vocabulary.special.end
    ended: list[list[TokenIds]] = [[(*s, end) for s in lexicon.as_words(i)] for i in samples.ids]
    return ended, [references[key] for key in samples.keys]


def _outside(function: OutsideFunction, samples: Samples) -> list[float]:
    with torch.no_grad():  # It is called during the forward pass.
        return function(sum(map(len, samples.ids)), samples)
