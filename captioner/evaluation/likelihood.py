"""How likely a model finds held-out references. No search is in it."""

import torch

from captioner.data.features import load_batches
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
    batches = [keys[start : start + _BATCH_SIZE] for start in range(0, len(keys), _BATCH_SIZE)]
    loaded = load_batches(evaluator.records, batches, [*predictor.views], predictor.device)
    for batch, features in zip(batches, loaded, strict=True):
        ids = [
            [tuple(codec.encode(text)[:MAX_WORDS]) for text in images[k].captions] for k in batch
        ]
        reader = encode(predictor.models, features, predictor.settings.weights)["forward"]
        by_image = reader.log_probs(ids).cpu().split([*map(len, ids)])  # each is [references]
        for key, its, sums in zip(batch, ids, by_image, strict=True):
            tokens = sum(len(sentence) + 1 for sentence in its)
            per_image[images[key].image_id] = {KEY: sums.sum().item() / tokens}
    mean = sum(row[KEY] for row in per_image.values()) / len(per_image)
    return Scores(
        {KEY: mean}, per_image, summary={"tokens": short_digest(sorted(codec.vocabulary.words))}
    )
