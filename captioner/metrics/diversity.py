"""Figures that need no references: how long, how whole and how varied captions are."""

import logging
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from captioner.data.unpaired import read_unpaired
from captioner.metrics.bleu import bleu_from_statistics, bleu_statistics
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from captioner.metrics.ngram_index import NgramIndex, split_joined
from captioner.text.encoded import EncodedCaptions
from captioner.text.languages import Tokenizer, is_english, tokenizer_for
from extract.base.errors import SettingsError
from extract.base.paths import PathLike, as_paths
from extract.base.progress import counted

logger = logging.getLogger(__name__)

Sentence = tuple[str, ...]

# A caption that ends on one of these was cut short: the known ailment of self-critical training.
BAD_ENDINGS = frozenset(
    {"a", "an", "the", "in", "for", "at", "of", "with", "before", "after", "on", "upon", "near"}
    | {"to", "is", "are", "am", "and"}
)


def length_and_endings(captions: Collection[str], language: str) -> dict[str, float]:
    """The mean number of tokens and, in English, the share that end on a word like "with"."""
    sentences = [*map(tokenizer_for(language), captions)]
    found = {"words": sum(map(len, sentences)) / len(sentences)}
    if is_english(language):
        broken = sum(words[-1] in BAD_ENDINGS for words in sentences if words)
        found["bad_endings"] = broken / len(sentences)
    return found


class Diversity(Metric):
    """Vocabulary size, the shares of distinct and novel captions, Div-n and self-BLEU.

    `training_captions` are the files that a novel caption is not in: by default what the run was
    trained on, or the training split of the references' file. `n_best` cuts each image's list.
    """

    name = "diversity"

    def __init__(
        self, *, training_captions: PathLike | Iterable[PathLike] = (), n_best: int | None = None
    ) -> None:
        if n_best is not None and n_best < 2:
            raise SettingsError("an n-best list has at least 2 captions")
        self.inputs = as_paths(training_captions)
        self._n_best = n_best

    def prepare(self, scored: ImageSet) -> Scorer:
        split = partial(_split, tokenizer_for(scored.language))
        training = {path: read_unpaired(path, ()) for path in self.inputs} or scored.training()
        groups = counted([*chain(*training.values())], "Splitting the training captions")
        learned = {" ".join(split(text)) for group in groups for text in group}
        sources = [*map(str, training)]
        if not learned:
            logger.warning("to count novel captions, give --training-captions")

        def score(captions: NBest) -> Scores:
            lists = [[*map(split, texts[: self._n_best])] for texts in captions.values()]
            best = [sentences[0] for sentences in lists]
            summary: dict[str, Any] = {
                "vocabulary": len({*chain(*best)} - {"<unk>"}),
                "distinct": len({*best}) / len(best),
            }
            if learned:
                summary["novel"] = sum(" ".join(words) not in learned for words in best) / len(best)
                summary["training_captions"] = sources
            return Scores({}, {}, summary=summary | self._within_lists(lists))

        return score

    def _within_lists(self, lists: list[list[Sentence]]) -> dict[str, float]:
        if not (several := [sentences for sentences in lists if len(sentences) > 1]):
            logger.warning(
                "Div-n and self-BLEU need several captions an image, from a beam or from sampling"
            )
            return {}
        if single := len(lists) - len(several):
            logger.warning("Div-n and self-BLEU leave out %d image(s) with one caption", single)
        if short := sum(len(sentences) < (self._n_best or 0) for sentences in several):
            logger.warning("%d n-best list(s) have fewer than %d captions", short, self._n_best)
        return {
            "n_best": sum(map(len, several)) / len(several),
            "div_1": float(np.mean([div_n(sentences, 1) for sentences in several])),
            "div_2": float(np.mean([div_n(sentences, 2) for sentences in several])),
            "self_bleu": self_bleu(several),
        }


def div_n(sentences: Collection[Sentence], n: int) -> float:
    """Distinct n-grams for each word, not for each n-gram, as in Shetty et al. 2017."""
    grams = {words[i : i + n] for words in sentences for i in range(len(words) - n + 1)}
    return len(grams) / max(1, sum(map(len, sentences)))


def self_bleu(lists: Sequence[list[Sentence]]) -> float:
    """Their mBLEU-4: corpus BLEU of each rank against the rest of its lists, and then the mean.

    A rank counts by the number of lists that reach it.
    """
    scores, sizes = [], []
    for rank in range(max(map(len, lists))):
        corpus = [[s[rank], *s[:rank], *s[rank + 1 :]] for s in lists if rank < len(s)]
        encoded, _ = EncodedCaptions.of(corpus)
        scores.append(bleu_from_statistics(bleu_statistics(NgramIndex(encoded)).sum(axis=0))[-1])
        sizes.append(len(corpus))
    return float(np.average(scores, weights=sizes))


def _split(tokenizer: Tokenizer, text: str) -> Sentence:
    return tuple(split_joined(tokenizer(text)))
