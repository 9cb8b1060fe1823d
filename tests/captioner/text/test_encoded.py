"""The arrays, against the same worked out word by word."""

import random
from collections import Counter

import pytest

from captioner.text.encoded import EncodedCaptions, SentencesByKey
from captioner.text.vocabulary import Vocabulary
from tests.support.models import END


def by_image(captions):
    return list(SentencesByKey([str(n) for n in range(captions.images)], captions).values())


@pytest.mark.parametrize("seed", range(20))
def test_sentences_references_and_frequencies(seed, monkeypatch):
    if seed % 2:  # as for a corpus too large for the short cut
        monkeypatch.setattr("extract.base.bulk._KEY_BITS", 0)
    chance = random.Random(seed)
    lexicon = ["<unk>", *"zyxabc", "é"][: chance.randint(1, 8)]
    images = [
        [chance.choices(lexicon, k=chance.randint(1, 7)) for _ in range(chance.randint(1, 3))]
        for _ in range(chance.randint(1, 12))
    ]
    vocabulary = Vocabulary(["x", "a", "never"])
    captions, words = EncodedCaptions.of(images)

    trimmed = [[tuple(vocabulary.encode(s[:4])) for s in image] for image in images]
    assert by_image(captions.trimmed(words, vocabulary, 4)) == trimmed

    rare = sorted({w for image in images for s in image for w in s} - {*vocabulary.words})
    ids = {word: index for index, word in enumerate([*vocabulary.words, *rare], 2)}
    expected = [[(*map(ids.get, s), END) for s in image] for image in images]
    references = captions.as_references(words, vocabulary)
    assert by_image(references) == expected

    counted = sorted((tuple(gram), count) for gram, count in references.frequencies())
    by_hand = Counter()
    for image in expected:
        by_hand.update({s[i : i + n] for s in image for n in (1, 2, 3, 4) for i in range(len(s))})
    assert counted == sorted((gram, count) for gram, count in by_hand.items() if count > 1)
