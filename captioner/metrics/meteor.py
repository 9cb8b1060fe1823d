"""METEOR 1.5 (Denkowski and Lavie 2014), from the official jar's alignments."""

from collections.abc import Sequence

import numpy as np

from captioner.metrics.java import failure, find_java, official_file, run_java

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


def meteor_statistics(images: Sequence[Sequence[str]], timeout: float) -> np.ndarray:
    """[images, 23]. An image is its tokenized candidate and then its references."""
    lines = (["SCORE", *references, candidate] for candidate, *references in images)
    request = "".join(" ||| ".join(t.replace("|||", "") for t in line) + "\n" for line in lines)
    java = run_java(meteor_command(), "METEOR", timeout, request.encode(errors="replace"))
    try:
        statistics = np.array(java.stdout.split(), float).reshape(len(images), _STATISTICS)
    except ValueError as error:
        what = f"answered with something other than scores ({error})"
        raise failure("METEOR", what, java.stderr) from error
    # METEOR counts no chunk for a sentence that matches whole.
    matches_whole = (statistics[:, 21:] == statistics[:, :2]).all(axis=1) & (statistics[:, 20] == 1)
    statistics[matches_whole, 20] = 0
    return statistics


def meteor_from_statistics(statistics: np.ndarray) -> np.ndarray:
    """[..., 23] statistics of an image, or summed over images, to [...] scores."""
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
