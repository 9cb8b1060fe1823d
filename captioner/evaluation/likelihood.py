"""How likely a model finds held-out references. No search is in it."""

import torch

from captioner.decoding.ensemble import encode
from captioner.decoding.settings import MAX_WORDS
from captioner.evaluation.evaluator import Evaluator, short_digest
from captioner.metrics.contract import Scores

NAME, KEY = "likelihood", "log_likelihood"
_BATCH_SIZE = 16  # images, each with the logits of all its references


@torch.no_grad()
def held_out_likelihood(evaluator: Evaluator) -> Scores:
    """Nats a token, read from left to right. It compares only models with the same `tokens`."""
    predictor, images, per_image = evaluator.predictor, evaluator.images, {}
    codec, keys = predictor.runs[0].codec, [key for key in images if images[key].captions]
    for batch, features in predictor.batches(evaluator.records, keys, _BATCH_SIZE):
        ids = [
            [tuple(codec.encode(text)[:MAX_WORDS]) for text in images[k].captions] for k in batch
        ]
        reader = encode(predictor.models, features, predictor.settings.weights)["forward"]
        by_image = reader.log_probs(ids).cpu().split([*map(len, ids)])  # each is [references]
        for key, its, sums in zip(batch, ids, by_image, strict=True):
            tokens = sum(len(sentence) + 1 for sentence in its)
            per_image[images[key].image_id] = {KEY: sums.sum().item() / tokens}
    mean = sum(row[KEY] for row in per_image.values()) / len(per_image)
    # Names take their probability from the words, so they are part of what must be alike.
    written = sorted([*codec.vocabulary.words, *(name.text for name in codec.names)])
    return Scores({KEY: mean}, per_image, summary={"tokens": short_digest(written)})
