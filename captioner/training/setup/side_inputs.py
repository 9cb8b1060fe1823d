"""The inputs that only some models read: regions' relations, and the captions' scene graphs."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from captioner.data.features import RecordSource
from captioner.data.graphs.parsing import parse_captions
from captioner.data.graphs.relations import Relations, commonest_predicates
from captioner.data.graphs.scene_graphs import (
    SceneGraphs,
    further_labels,
    read_graphs,
    write_graphs,
)
from captioner.recipes import Recipe
from captioner.recipes.settings import CAPTIONS
from captioner.runs import Run
from captioner.runs.folder import GRAPHS_NAME
from captioner.text.codec import Codec
from captioner.text.languages import is_english
from captioner.training.objectives.cross_entropy import GraphsOf
from extract.base.errors import SettingsError
from extract.store import FeatureStore, ViewInfo

logger = logging.getLogger(__name__)


def check_side_inputs(
    recipe: Recipe, paths: Mapping[str, Path], offered: Mapping[str, ViewInfo]
) -> None:
    """The stages' losses, and the files that only some models read."""
    settings, losses = recipe.settings, recipe.model_type.own_losses
    for name, stage in settings.pretrain.items():
        if stage.loss not in (known := [CAPTIONS, *losses]):
            raise SettingsError(
                f"pretrain.{name}.loss is {stage.loss!r}; choose from {', '.join(known)}"
            )
        if stage.text_ratio and stage.loss in losses and losses[stage.loss].reads_graphs:
            raise SettingsError(f"pretrain.{name}.text_ratio must be 0: --text brings no graphs")
    if "graphs" in paths and not recipe.reads_graphs:
        raise SettingsError("--graphs would not be used: no stage of this recipe learns from them")
    if recipe.reads_graphs and "graphs" not in paths and not is_english(settings.data.language):
        raise SettingsError(
            "the parser reads only English; give sentence graphs with --graphs FILE"
        )
    if "relations" in paths and not settings.model.predicate_count:
        raise SettingsError(
            "--relations would not be used: this model reads none; gcn-lstm does, "
            "with --set model.graph=semantic"
        )
    if settings.model.predicate_count and "relations" not in paths:
        raise SettingsError("this model reads each image's relations; pass --relations FILE")
    if "relations" in paths and offered[view := settings.model.view_names[0]].kind != "regions":
        raise SettingsError(f"--relations joins regions, and the view {view} is a grid")


class SideInputs:
    def __init__(
        self,
        paths: Mapping[str, Path],
        store: FeatureStore,
        view: str,
        train: list[str],
        val: list[str],
    ) -> None:
        self._paths, self._store, self._train = paths, store, train
        self._file = Relations(paths["relations"], view) if "relations" in paths else None
        self._relations = self._file.of_stored(store, train + val) if self._file else {}

    def prepare(
        self, out: Path, recipe: Recipe, codec: Codec, captions: Mapping[str, Sequence[str]]
    ) -> tuple[dict[str, list[str]], dict[str, str]]:
        """A new run's `labels` and further `sources`, from the training images alone.

        It keeps its own copy of their graphs, so that they are never parsed twice.
        """
        labels, sources = {}, {}
        if count := recipe.settings.model.predicate_count:
            relations = [self._relations[key] for key in self._train]
            labels["predicates"] = commonest_predicates(relations, count)
        if recipe.reads_graphs:
            if "graphs" in self._paths:
                graphs = read_graphs(self._paths["graphs"], self._store, self._train)
            else:
                texts = {key: captions[key] for key in self._train}
                graphs, sources["graphs"] = parse_captions(texts, recipe.settings.data.parser)
            write_graphs(out / GRAPHS_NAME, graphs)
            labels["graphs"] = further_labels(graphs.values(), _token_ids(codec))
        return labels, sources

    def records(self, run: Run) -> RecordSource[str]:
        """The store, with the relations if there are any."""
        if not self._file:
            return self._store
        self._file.predicates = run.record.labels["predicates"]
        return self._file.joined_to(self._store, self._relations)

    def graphs(self, run: Run) -> GraphsOf:
        graphs = read_graphs(run.path / GRAPHS_NAME, self._store, self._train)
        further = enumerate(run.record.labels.get("graphs", ()), len(run.vocabulary))
        ids = _token_ids(run.codec) | {label: index for index, label in further}
        known = [label in ids for graph in graphs.values() for label in graph.labels()]
        logger.info(
            "sentence graphs: %s of their %s labels are too rare to learn, and are left out",
            *(f"{known.count(False):,}", f"{len(known):,}"),
        )
        return lambda keys, device: SceneGraphs.of([graphs[key] for key in keys], ids, device)


def _token_ids(codec: Codec) -> dict[str, int]:
    """By label. A subword stands for one only where it starts a word."""
    return {text.strip(): n for n, text in codec.spellings().items() if text.startswith(" ")}
