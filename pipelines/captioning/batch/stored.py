"""Captions from a store's features, for which no extractor is needed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.data.features import load_batches
from captioner.evaluation.predictor import Predictor, seeded
from extract.base.errors import CaptionerError
from extract.store import FeatureStore
from pipelines.captioning.batch.sources import Item
from pipelines.captioning.caption import Caption, make_caption
from pipelines.captioning.engines.interface import About


class StoreWorker:
    def __init__(
        self, store: Path, runs: list[Path], options: Mapping[str, Any], seed: int, device: str
    ) -> None:
        given = {key: options.get(key) for key in ("stage", "settings", "model_file", "relations")}
        self._predictor = predictor = Predictor.load(runs, device=device, **given)
        self._store, self._seed = FeatureStore(store), seed
        if lacking := [view for view in predictor.views if view not in self._store.views]:
            raise CaptionerError(f"{store}: has no {lacking[0]} view, which {runs[0].name} reads")
        predictor.check_store(self._store)
        self._records = predictor.records(self._store, [*self._store])
        models, stages = [run.record.model for run in predictor.runs], [*predictor.stages]
        self.about = About(models, stages, predictor.most_candidates, predictor.batch_size())

    def captions(self, items: Sequence[Item]) -> Iterator[Caption | str]:
        predictor, size = self._predictor, self.about.batch_size
        lacking = [self._lacking_view(item.name) for item in items]
        keys = [item.name for item, view in zip(items, lacking, strict=True) if not view]
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        loaded = load_batches(self._records, batches, [*predictor.views], predictor.device)
        explained = (found for features in loaded for found in predictor.explain(features))
        codec = predictor.runs[0].codec
        captions = (make_caption(codec, found.candidates, found.log_probs) for found in explained)
        with seeded(self._seed + items[0].position, predictor.device):
            for view in lacking:
                yield f"the store lacks its {view} view" if view else next(captions)

    def _lacking_view(self, key: str) -> str | None:
        return next((v for v in self._predictor.views if key not in self._store.entries(v)), None)
