"""The training captions' scene graphs. A run keeps its own copy, and is never parsed twice."""

import logging
from pathlib import Path

from captioner.data.graphs.parsing import parse_captions
from captioner.data.graphs.scene_graphs import SceneGraph, further_labels, read_graphs, write_graphs
from captioner.runs import Run
from captioner.runs.folder import GRAPHS_NAME
from captioner.text.codec import Codec
from captioner.training.dataset import TrainingSet
from captioner.training.pretraining import TrainingGraphs
from extract.base.paths import sha256_of

logger = logging.getLogger(__name__)


def keep_graphs(
    out: Path, dataset: TrainingSet, file: Path | None, parser: str, codec: Codec
) -> tuple[list[str], str]:
    """Write those of the training images alone. Gives their further labels, and their source."""
    graphs: dict[str, SceneGraph]
    if file:
        graphs, source = read_graphs(file, dataset.store, dataset.keys), sha256_of(file)
    else:
        graphs, source = parse_captions(
            {k: dataset.images[k].captions for k in dataset.keys}, parser
        )
    write_graphs(out / GRAPHS_NAME, graphs)
    return further_labels(graphs.values(), _token_ids(codec)), source


def kept_graphs(run: Run, dataset: TrainingSet) -> TrainingGraphs:
    graphs = read_graphs(run.path / GRAPHS_NAME, dataset.store, dataset.keys)
    further = enumerate(run.record.labels.get("graphs", ()), len(run.vocabulary))
    ids = _token_ids(run.codec) | {label: index for index, label in further}
    known = [label in ids for graph in graphs.values() for label in graph.labels()]
    logger.info(
        "sentence graphs: %s of their %s labels are too rare to learn, and are left out",
        *(f"{known.count(False):,}", f"{len(known):,}"),
    )
    return TrainingGraphs(graphs, ids)


def _token_ids(codec: Codec) -> dict[str, int]:
    """By label. A subword stands for one only where it starts a word."""
    words = codec.vocabulary.words
    spelt = zip(map(codec.spell, words), codec.vocabulary.encode(words), strict=True)
    return {text.strip(): index for text, index in spelt if text.startswith(" ")}
