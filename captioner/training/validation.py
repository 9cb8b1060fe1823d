"""Scoring the model during training."""

from captioner.evaluation import caption_statistics
from captioner.metrics.scoring import compute_scores
from captioner.predictor import Predictor, seeded
from captioner.training.corpus import Corpus
from captioner.training.team import Team


def validate(predictor: Predictor, corpus: Corpus, team: Team) -> dict[str, float] | None:
    """Each process decodes its own share of the images. None if a signal cut it short."""
    settings, images = predictor.runs[0].settings, corpus.validation
    share = list(images)[team.rank :: team.size]
    texts = {}
    with seeded(settings.seed, team.device):
        decoded = predictor.caption_stored(corpus.store, share, settings.runtime.decode_batch_size)
        for key, candidates in zip(share, decoded, strict=True):
            if team.stop_signal:
                break
            texts[key] = predictor.text(candidates[0])
    texts = {key: text for part in team.gather(texts) for key, text in part.items()}
    if len(texts) < len(images):
        return None
    references = {key: image.captions for key, image in images.items()}
    scores = compute_scores({key: texts[key] for key in images}, references).overall
    return {**scores, **caption_statistics(list(texts.values())), "images": len(texts)}
