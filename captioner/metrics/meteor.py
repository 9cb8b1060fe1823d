"""METEOR 1.5 (Denkowski and Lavie 2014), from the official jar."""

from collections.abc import Sequence

import numpy as np

from captioner.metrics.java import find_java, official_file, running

# METEOR 1.5's parameters for English, and the weights of its four kinds of match.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_MATCH_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
_STATISTICS = 23


def meteor_command() -> list[str]:
    """Raises if METEOR cannot run here."""
    jar = official_file("meteor/meteor-1.5.jar", "METEOR")
    official_file("meteor/data/paraphrase-en.gz", "METEOR")
    java, _ = find_java("METEOR")
    # Left alone, Java takes the encoding and the decimal mark from the user's locale.
    locale = ["-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
    return [java, "-Xmx2G", *locale, "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]


def meteor(
    images: Sequence[Sequence[str]], timeout: float
) -> tuple[float, list[float], np.ndarray]:
    """The corpus score, each image's, and [images, 23] statistics. An image is as for `spice`."""
    with running(meteor_command(), "METEOR", timeout) as java:
        lines = []
        for candidate, *references in images:
            lines += java.ask(_request("SCORE", *references, candidate))
        replies = java.ask(_request("EVAL", *lines), answers=len(lines) + 1)
        try:
            *per_image, overall = map(float, replies)
            statistics = np.array([line.split() for line in lines], dtype=float)
            statistics = statistics.reshape(len(lines), _STATISTICS)
        except ValueError as error:
            raise java.failure(f"answered with something other than scores ({error})") from error
    # When pooling, the jar counts no chunk for a sentence that matches whole.
    matches_whole = (statistics[:, 21:] == statistics[:, :2]).all(axis=1) & (statistics[:, 20] == 1)
    statistics[matches_whole, 20] = 0
    return overall, per_image, statistics


def meteor_from_statistics(statistics: np.ndarray) -> np.ndarray:
    """[..., 23] statistics, summed over images, to [...] scores. Resampling needs no Java."""
    # A last axis of 2 is the candidate's side and then the reference's.
    words, function_words = statistics[..., 0:2], statistics[..., 2:4]
    by_kind = statistics[..., 4:20].reshape(*statistics.shape[:-1], 4, 2, 2)
    chunks, matched_words = statistics[..., 20], statistics[..., 21:]
    matches = np.einsum("...kcs,k,c->...s", by_kind, _MATCH_WEIGHTS, [_DELTA, 1 - _DELTA])
    lengths = _DELTA * (words - function_words) + (1 - _DELTA) * function_words
    with np.errstate(divide="ignore", invalid="ignore"):
        precision, recall = np.moveaxis(matches / lengths, -1, 0)
        mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
        penalty = _GAMMA * (chunks / matched_words.mean(axis=-1)) ** _BETA
        return np.nan_to_num(mean * (1 - penalty))


def _request(*fields: str) -> str:
    return " ||| ".join(field.replace("|||", "") for field in fields)
