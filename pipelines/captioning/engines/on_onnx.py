"""An ONNX bundle, run without torch."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import cast

import numpy as np
from PIL import Image

from captioner.decoding import DecodeSettings
from captioner.decoding.ranking import rank
from captioner.decoding.rules import Rules
from captioner.decoding.without_torch import search
from captioner.runs import RunFolder
from captioner.text.directions import Direction
from extract.base.errors import SettingsError
from extract.base.progress import activity
from extract.base.settings import with_changes
from extract.images.resizing import resized
from extract.images.tones import as_view_began
from pipelines.captioning.bundle_manifest import Bundle, checking, graph_path
from pipelines.captioning.caption import Caption, make_caption, place_attention
from pipelines.captioning.engines.fingerprints import digests, fingerprint_of
from pipelines.captioning.engines.interface import Engine, EngineOptions, Pending
from pipelines.captioning.engines.onnx_sessions import Arrays, OnnxDecoder, Session

logger = logging.getLogger(__name__)

_IN_THE_GRAPHS = ("lookahead", "normalise_lookahead", "weights", "capture", "precision")


class OnnxEngine(Engine):
    has_scores = True
    batch_size = 2  # Each image is computed alone; this only has the next one decoded meanwhile.

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        assert bundle.graphs
        self._bundle, self._graphs, self._run = bundle, bundle.graphs, RunFolder(bundle.path)
        graphs, self._changes = bundle.graphs, options.get("settings") or {}
        changes = {key.removeprefix("decode."): value for key, value in self._changes.items()}
        fixed = [key for key in changes if key in _IN_THE_GRAPHS or "." in key]
        for key, value in options.items():
            if value and key not in ("device", "settings") and value != graphs.stage:
                fixed.append(f"--{key.removesuffix('_file')}")
        if fixed:
            raise SettingsError(f"{bundle.path}: its {fixed[0]} was fixed when it was exported")
        self._settings = with_changes(DecodeSettings(), graphs.decode | changes)
        self._searched = self._settings.searched(cast(list[Direction], graphs.directions))
        self._chance, self._note = np.random.default_rng(), graphs.attention_note
        self.models, self.stages = [self._run.stored.model], [graphs.stage]
        self.most_candidates = self._settings.hypotheses * len(self._searched)

    def fingerprint(self) -> dict[str, str]:
        """Its backbones are those that its record names."""
        folder = self._bundle.path
        files = sorted([*folder.glob("encoder.*"), *folder.glob("step.*")])
        run = f"{digests(files)} {self._graphs.decode}"
        return fingerprint_of([folder], self._changes) | {"run 1": run}

    def load(self, device: str) -> None:
        folder, graphs = self._bundle.path, self._graphs
        if device not in ("auto", "cpu"):
            raise SettingsError(f"{folder}: an ONNX bundle runs on the CPU; drop --device")
        with activity("Loading the graphs"), checking([self._bundle]):
            self._backbones = {v: Session(graph_path(folder, "backbone", v)) for v in graphs.views}
            self._encoder = Session(graph_path(folder, "encoder"), threads=1)
            self._steps = {
                cast(Direction, direction): [
                    Session(graph_path(folder, "step", direction, ahead=ahead), threads=1)
                    for ahead in sorted({False, graphs.predicts_ahead})
                ]
                for direction in graphs.directions
            }
        self.has_attention = "attention" in self._steps["forward"][0].outputs

    def prepare(self, picture: Image.Image) -> Arrays:
        return {
            view: resized(
                as_view_began(picture, self._run.stored.views[view]),
                (how["size"], how["size"]),
                how["filter"],
            )
            for view, how in self._graphs.views.items()
        }

    def captions(self, images: Sequence[Pending], attention: bool) -> list[Caption]:
        if attention and self._note:
            logger.warning("%s: %s", self._run.stored.model, self._note)
            self._note = ""
        return [self._caption(image, attention) for image in images]

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        self._chance = np.random.default_rng(seed)
        return nullcontext()

    def _caption(self, image: Pending, attention: bool) -> Caption:
        run, graphs, settings = self._run, self._graphs, self._settings
        features = {"size": np.array([image.size], np.float32)}
        for view, backbone in self._backbones.items():
            stored = run.stored.views[view].dtype  # The model was trained on values so rounded.
            outputs = backbone({"pixels": image.inputs[view][None]})
            features |= {name: x.astype(stored).astype(np.float32) for name, x in outputs.items()}
        encoded = self._encoder(features)
        decoders = {
            direction: OnnxDecoder(direction, run.codec.special, encoded, steps, graphs.rows)
            for direction, steps in self._steps.items()
        }
        searched = (decoders[direction] for direction in self._searched)
        rules = Rules(settings, run.codec.special, graphs.predicts_ahead)
        found = [h for decoder in searched for h in search(decoder, rules, self._chance)]
        cider = run.cider if settings.ranking == "consensus" else None
        [ranked] = rank([found], decoders, settings, cider, run.lexicon.as_words if cider else list)
        [(log_probs, by_token)] = decoders[ranked[0].direction].read([ranked[0].ids])
        looked = None
        if attention:
            [(view, how), *_] = graphs.views.items()
            info = replace(run.stored.views[view], shape=tuple(how["shape"]))
            by_word = [by_token[word.tokens].mean(0) for word in run.codec.words(ranked[0].ids)]
            looked = place_attention(view, info, np.stack(by_word), None, image.size)
        return make_caption(run.codec, ranked, log_probs, looked)
