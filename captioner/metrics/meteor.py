"""METEOR 1.5 (Denkowski and Lavie 2014), from the official jar."""

from collections.abc import Sequence

from captioner.metrics.java import find_java, official_file, running


def meteor_command() -> list[str]:
    """Raises if METEOR cannot run here."""
    jar = official_file("meteor/meteor-1.5.jar", "METEOR")
    official_file("meteor/data/paraphrase-en.gz", "METEOR")
    java, _ = find_java("METEOR")
    # Left alone, Java takes the encoding and the decimal mark from the user's locale.
    locale = ["-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
    return [java, "-Xmx2G", *locale, "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]


def meteor(
    candidates: Sequence[str], references: Sequence[Sequence[str]], timeout: float
) -> tuple[float, list[float]]:
    """The corpus score, from pooled statistics, and each image's. Captions come tokenized."""
    with running(meteor_command(), "METEOR", timeout) as java:
        statistics = []
        for candidate, sentences in zip(candidates, references, strict=True):
            statistics += java.ask(_request("SCORE", *sentences, candidate))
        replies = java.ask(_request("EVAL", *statistics), answers=len(statistics) + 1)
        try:
            *per_image, overall = map(float, replies)
        except ValueError as error:
            raise java.failure(f"answered with something other than scores ({error})") from error
    return overall, per_image


def _request(*fields: str) -> str:
    return " ||| ".join(field.replace("|||", "") for field in fields)
