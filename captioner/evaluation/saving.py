"""An evaluation's files: COCO results, and beside them the scores with how they were made."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from captioner.evaluation.evaluator import Evaluation
from captioner.metrics.results import write_results
from captioner.runs import RunFolder
from extract.base.formats import Format
from extract.base.outputs import claim_results, free_stem, replacing
from extract.base.paths import PathLike

# Version 1 had no `leakage`. Nothing of ours reads these back.
_SCORES = Format("captioner-scores", [dict])


def save_evaluation(
    evaluation: Evaluation, path: PathLike | None = None, *, per_image: PathLike | None = None
) -> Path:
    """Write the files, by default into the run's `results` folder; return the results' path."""
    with claim_evaluation(evaluation.record, path, per_image) as save:
        return save(evaluation)


@contextmanager
def claim_evaluation(
    record: Mapping[str, Any],
    path: PathLike | None,
    per_image: PathLike | None,
    other_inputs: Iterable[PathLike] = (),
) -> Iterator[Callable[[Evaluation], Path]]:
    """Refuse a wrong path before the decoding that `record` describes; give what saves it after."""
    runs = [RunFolder(run) for run in record["runs"] if RunFolder.exists(run)]
    results = Path(path) if path else _default_path(runs, record)
    scores = results.parent / f"{results.stem}.scores.json"
    inputs = [record["captions"], record["features"], *other_inputs]
    inputs += [given for run in runs for given in run.stored.inputs.values()]

    def save(evaluation: Evaluation) -> Path:
        with replacing(results) as partial:
            write_results(partial, evaluation.captions)
        with replacing(scores) as partial:
            _SCORES.write(partial, evaluation.scores.overall | evaluation.record)
        if per_image:
            with replacing(Path(per_image)) as partial:
                write_results(partial, evaluation.captions, evaluation.scores)
        return results

    with claim_results(results, scores, per_image, inputs=inputs):
        yield save


def _default_path(runs: list[RunFolder], record: Mapping[str, Any]) -> Path:
    name = Path(record["runs"][0]).name.rpartition(":")[2]
    folder = runs[0].path / "results" if runs and not runs[0].bundled else Path(f"{name}-results")
    weights = "ensemble" if len(runs) > 1 else "".join(record["stages"])
    stem = folder / "-".join(filter(None, [record["split"], weights, record["variant"]]))
    return Path(f"{free_stem(stem, ['.json', '.scores.json'])}.json")
