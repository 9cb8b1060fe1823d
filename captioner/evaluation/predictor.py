"""Trained runs, loaded and ready to caption features."""

import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from captioner.data.features import Features, RecordSource, load_batches, stack_records, to_device
from captioner.data.graphs.relations import Relations
from captioner.decoding.ensemble import Ensembles, encode
from captioner.decoding.generation import attention_weights, decode, token_log_probs
from captioner.decoding.ranking import Hypothesis
from captioner.decoding.settings import DecodeSettings
from captioner.decoding.steering import Steering
from captioner.devices import pick_device, seeded
from captioner.models import CaptionModel
from captioner.runs import Run
from captioner.runs.folder import ModelFiles, RunPaths, run_paths
from extract.base.errors import CaptionerError, SettingsError
from extract.base.memory import explaining_memory
from extract.base.paths import PathLike
from extract.base.progress import activity
from extract.store import FeatureStore, ViewInfo, ViewRecord

# The most images, and the most hypotheses, in a batch whose size nobody chose. A GPU takes as
# many launches for a large batch as for a small one; a CPU gains nothing from a large one.
_GPU_BATCH, _OTHER_BATCH = (250, 2000), (50, 1000)
_warn_once = functools.cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class Predictor:
    """One run, or several as an ensemble; the first gives the decoding settings."""

    runs: Sequence[Run]
    models: Sequence[CaptionModel]
    settings: DecodeSettings
    stages: Sequence[str] = ()  # whose weights the models hold; none while they are training
    relations: PathLike | None = None  # in place of the runs' own file

    def __post_init__(self) -> None:
        _check_alike(self.runs)
        if (count := len(self.settings.weights)) not in (0, len(self.runs)):
            raise SettingsError(f"decode.weights has {count} for {len(self.runs)} run(s)")

    @classmethod
    def load(
        cls,
        runs: RunPaths,
        *,
        stage: str | None = None,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        model_file: ModelFiles = None,
        allow_edited: bool = False,
        relations: PathLike | None = None,
        names: PathLike | None = None,
        only_names: bool = False,
    ) -> "Predictor":
        opened = tuple(
            Run(
                path,
                model_file=model_file,
                allow_edited=allow_edited,
                names=names,
                only_names=only_names,
            )
            for path in run_paths(runs)
        )
        if relations and not any(map(_relations_read, opened)):
            raise SettingsError(f"{opened[0].path}: reads no relations; drop --relations")
        stages = tuple(run.choose_stage(stage) for run in opened)
        decoding, where = opened[0].decoding(stages[0], settings), pick_device(device)
        with activity("Loading the weights"), explaining_memory("the model is too large"):
            models = [run.load_model(name, where) for run, name in zip(opened, stages, strict=True)]
        return cls(opened, tuple(models), decoding, stages, relations)

    def __call__(self, features: Features) -> list[list[Hypothesis]]:
        """Each image's candidates, best first."""
        with self._within_memory():
            encoded = encode(self.models, features, self.settings.weights)
            automaton = Steering().automaton(self.settings, self.runs[0].codec)
            return decode(encoded, self.settings, self.runs[0], automaton)

    def explain(
        self, images: Sequence[Mapping[str, ViewRecord]], steering: Steering, *, attention: bool
    ) -> Iterator[tuple[list[Hypothesis], np.ndarray, np.ndarray | None]]:
        """With each image's candidates, the best one's log-probabilities [tokens] and attention."""
        records = {view: [image[view] for image in images] for view in self.views}
        features = to_device(stack_records(records, self.views), self.device)
        with self._within_memory():
            encoded = encode(self.models, features, self.settings.weights)
            automaton = steering.automaton(self.settings, self.runs[0].codec)
            found = decode(encoded, self.settings, self.runs[0], automaton)
            best = [candidates[0] for candidates in found]
            maps = self.attention(features, best, encoded) if attention else [None] * len(best)
            return zip(found, token_log_probs(encoded, best), maps, strict=True)

    def attention(
        self, features: Features, captions: Sequence[Hypothesis], encoded: Ensembles | None = None
    ) -> list[np.ndarray]:
        """The first model's, [tokens, vectors] for each image."""
        if note := self.models[0].attention_note:
            _warn_once("%s: %s", self.runs[0].record.model, note)
        return attention_weights(encoded or encode(self.models[:1], features), features, captions)

    @property
    def device(self) -> torch.device:
        return next(self.models[0].parameters()).device

    @property
    def views(self) -> dict[str, ViewInfo]:
        """Those that any of the models reads."""
        return {view: info for run in self.runs for view, info in run.record.views.items()}

    @property
    def relating(self) -> Run | None:
        """A run that reads relations, if any does. All such read the same ones."""
        return next(filter(_relations_read, self.runs), None)

    @functools.cached_property
    def side_input(self) -> Relations | None:
        """What the models read of each image besides its features, from a file."""
        if not (run := self.relating):
            return None
        view, *predicates = _relations_read(run)
        return Relations(run.find_input("relations", self.relations), view, predicates)

    def records(self, store: FeatureStore, keys: Collection[str]) -> RecordSource[str]:
        """The store, with any side input of these images."""
        side = self.side_input
        return side.joined_to(store, side.of_stored(store, keys)) if side else store

    @property
    def most_candidates(self) -> int:
        directions = {name for model in self.models for name in model.directions}
        return self.settings.hypotheses * len(self.settings.searched(directions))

    def batch_size(self, setting: int = 0) -> int:
        """Images to decode at once. Without a `setting`, what suits the device and the beam."""
        images, hypotheses = _GPU_BATCH if self.device.type == "cuda" else _OTHER_BATCH
        return setting or max(1, min(images, hypotheses // self.most_candidates))

    def text(self, hypothesis: Hypothesis) -> str:
        return self.runs[0].codec.decode(hypothesis.ids)

    def caption_stored(
        self, store: RecordSource[str], keys: Sequence[str], batch_size: int
    ) -> Iterator[list[Hypothesis]]:
        """The candidates of each key in turn."""
        for _, features in self.batches(store, keys, batch_size):
            yield from self(features)

    def batches(
        self, store: RecordSource[str], keys: Sequence[str], size: int
    ) -> Iterator[tuple[Sequence[str], Features]]:
        groups = [keys[start : start + size] for start in range(0, len(keys), size)]
        return zip(groups, load_batches(store, groups, [*self.views], self.device), strict=True)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, self.device)

    def check_store(self, store: FeatureStore) -> None:
        for view, info in self.views.items():
            if view in store.views and (differences := store.views[view].differences(info)):
                raise CaptionerError(
                    f"{store.path}: its {view} view is from another extractor than that of "
                    f"{self.runs[0].path} ({'; '.join(differences)}); extract a new store to match"
                )

    def _within_memory(self) -> AbstractContextManager[None]:
        width = "samples" if self.settings.method == "sample" else "beam"
        return explaining_memory(
            f"lower decode.{width} (now {self.settings.hypotheses}), or runtime.decode_batch_size"
        )


def _relations_read(run: Run) -> tuple[str, ...]:
    """The view, and the predicates in the order of their ids."""
    model = run.settings.model
    return (model.view_names[0], *run.record.labels["predicates"]) if model.predicate_count else ()


def _check_alike(runs: Sequence[Run]) -> None:
    if len({*filter(None, map(_relations_read, runs))}) > 1:
        raise CaptionerError("the runs that read relations differ in their view or predicates")
    views: dict[str, ViewInfo] = {}
    for run in runs:
        alike = type(run.codec) is type(runs[0].codec)
        if not alike or run.vocabulary.words != runs[0].vocabulary.words:
            raise CaptionerError(f"{run.path}: its vocabulary differs from that of {runs[0].path}")
        if len({(r.settings.model.names, tuple(r.codec.names)) for r in (run, runs[0])}) > 1:
            raise CaptionerError(f"{run.path}: its names differ from those of {runs[0].path}")
        for view, info in run.record.views.items():
            if differences := info.differences(views.setdefault(view, info)):
                raise CaptionerError(
                    f"{run.path}: its {view} extractor differs from the other runs' "
                    f"({'; '.join(differences)})"
                )
