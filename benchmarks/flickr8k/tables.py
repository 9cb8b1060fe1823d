"""What has been measured so far, as Markdown."""

from collections.abc import Iterator, Sequence

from benchmarks.flickr8k.plan import CLAIMS, ROWS, SEED_GROUPS
from benchmarks.flickr8k.study import Study
from captioner.data.caption_files import read_captions
from captioner.metrics.score_files import score_results
from captioner.metrics.significance import Interval, paired_test


def score_table(study: Study) -> Iterator[str]:
    yield "| Model | BLEU-4 | METEOR | ROUGE-L | CIDEr-D (95% interval) | Validation | Minutes |"
    yield "|---|---|---|---|---|---|---|"
    for name, row in ROWS.items():
        if not (val := study.saved(name, "val")):
            continue
        chosen = "".join(f", {key} {value}" for key, value in val["chosen"].items())
        cells = [""] * 4
        if test := study.saved(name, "test"):
            cells = [f"{100 * test[key]:.1f}" for key in ("Bleu_4", "METEOR", "ROUGE_L")]
            cells.append(_with_interval(Interval(**test["interval"]), ""))
        title = row.title + chosen.replace("lookahead", "λ =")
        yield f"| {title} | {' | '.join(cells)} | {100 * val['CIDEr']:.1f} | {val['minutes']:.0f} |"


def claim_table(study: Study) -> Iterator[str]:
    """Nothing until every row that it needs has been tested."""
    names = {name for pairs in CLAIMS.values() for pair in pairs for name in pair}
    names |= {name for group in SEED_GROUPS.values() for name in group}
    if not all(study.saved(name, "test") for name in names):
        return
    references = read_captions(study.captions)
    scores = {
        name: score_results(study.test_captions(name), references, metrics=["cider"]).scores
        for name in names
    }
    seeds = [[scores[name].overall["CIDEr"] for name in group] for group in SEED_GROUPS.values()]
    spread = max(max(values) - min(values) for values in seeds)
    yield f"\nSeeds differ by up to {100 * spread:.1f} in test CIDEr-D.\n"
    yield "| Claim | Rows | Difference (95% interval) | Verdict |"
    yield "|---|---|---|---|"
    for claim, pairs in CLAIMS.items():
        gains = [paired_test(scores[without], scores[name])["CIDEr"] for name, without in pairs]
        rows = "<br>".join(f"`{name}` − `{without}`" for name, without in pairs)
        figures = "<br>".join(_with_interval(gain, "+") for gain in gains)
        yield f"| {claim} | {rows} | {figures} | {verdict(gains, spread)} |"


def verdict(gains: Sequence[Interval], spread: float) -> str:
    """A difference counts if it exceeds the spread between seeds and its interval leaves out 0."""
    helps = sum(gain.value > spread and gain.low > 0 for gain in gains)
    harms = sum(gain.value < -spread and gain.high < 0 for gain in gains)
    found = {"supported": helps, "contradicted": harms, "cannot tell": len(gains) - helps - harms}
    parts = [name if n == len(gains) else f"{name} in {n}" for name, n in found.items() if n]
    return "; ".join(parts).capitalize()


def _with_interval(interval: Interval, sign: str) -> str:
    value, low, high = (
        f"{100 * x:{sign}.1f}" for x in (interval.value, interval.low, interval.high)
    )
    return f"{value} ({low} to {high})"
