"""Leaving out the pairs whose caption fits its picture least, as a teacher's mistakes do."""

import logging
from collections.abc import Sequence

import numpy as np

from captioner.names.lists import pooled_by_siglip, text_vectors
from extract.base.errors import SettingsError, examples
from extract.store import FeatureStore

logger = logging.getLogger(__name__)

Captions = dict[str, tuple[str, ...]]  # by key


def without_worst(
    captions: Captions, store: FeatureStore, views: Sequence[str], share: float
) -> Captions:
    """By the cosine of SigLIP's two vectors. An image that loses every caption goes too."""
    if not (view := pooled_by_siglip({name: store.views[name] for name in views})):
        raise SettingsError("data.drop_worst needs a model that reads a view from SigLIP")
    pairs = [(key, text) for key, texts in captions.items() for text in texts]
    vectors = text_vectors([text for _, text in pairs], store.views[view])  # [pairs, width]
    pictures = (np.asarray(store.read_view(key, view).pooled, np.float32) for key, _ in pairs)
    cosines = [text @ p / np.linalg.norm(p) for text, p in zip(vectors, pictures, strict=True)]
    worst, best = np.split(np.argsort(cosines, kind="stable"), [int(share * len(pairs))])
    kept: Captions = {}
    for key, text in (pairs[number] for number in sorted(best)):
        kept[key] = (*kept.get(key, ()), text)
    logger.info(
        "left out the %d of %d pairs that agree least (%s), which leaves %d of %d images",
        *(len(worst), len(pairs), examples([pairs[n][0] for n in worst]), len(kept), len(captions)),
    )
    return kept
