"""An ONNX bundle, run without torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil
from PIL import Image

from captioner.decoding.ranking import in_reading_order, rank
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.decoding.steering import Steering
from captioner.decoding.without_torch import Stepper, search
from captioner.names.best import BestNames
from captioner.runs import RunFolder
from captioner.text.vocabulary import Direction, SpecialIds, TokenIds, oriented
from extract.base.errors import CaptionerError, SettingsError
from extract.base.progress import activity
from extract.base.settings import with_changes
from extract.images.pixels import as_view_began, resized
from pipelines.captioning.bundle_manifest import Bundle, checking, graph_path
from pipelines.captioning.caption import Caption, make_caption, place_attention
from pipelines.captioning.engines.interface import (
    Engine,
    EngineOptions,
    Pending,
    digests,
    fingerprint_of,
    flags_given,
)

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_IN_THE_GRAPHS = ("lookahead", "normalise_lookahead", "weights", "capture", "precision")


class OnnxEngine(Engine):
    has_scores = True
    batch_size = 8  # the most searches that run side by side

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        assert bundle.graphs
        self._bundle, self._graphs, self._run = bundle, bundle.graphs, RunFolder(bundle.path)
        graphs, self._changes = bundle.graphs, options.get("settings") or {}
        changes = {key.removeprefix("decode."): value for key, value in self._changes.items()}
        fixed = [key for key in changes if key in _IN_THE_GRAPHS or "." in key]
        fixed += flags_given(options, *["stage"] * (options.get("stage") == graphs.stage))
        if fixed:
            raise SettingsError(f"{bundle.path}: its {fixed[0]} was fixed when it was exported")
        self._settings = with_changes(DecodeSettings(), graphs.decode | changes)
        self._searched = self._settings.searched(cast(list[Direction], graphs.directions))
        self._chance, self._note = np.random.default_rng(), graphs.attention_note
        self.models, self.stages = [self._run.stored.model], [graphs.stage]
        self.most_candidates = self._settings.hypotheses * len(self._searched)
        self.review_below = graphs.review_below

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
        views, prepared = self._run.stored.views, {}
        for view, how in self._graphs.views.items():
            toned = as_view_began(picture, views[view])
            prepared[view] = resized(toned, (how["size"], how["size"]), how["filter"])
        return prepared

    def captions(self, images: list[Pending], attention: bool, steering: Steering) -> list[Caption]:
        if attention and self._note:
            logger.warning("%s: %s", self._run.stored.model, self._note)
            self._note = ""
        # A backbone can use every core. A search is too small to, so several run side by side.
        features = [*map(self._features, images)]
        in_turn = self._settings.method == "sample"  # Draws come from one seeded generator.
        with ThreadPoolExecutor(1 if in_turn else _usual_threads()) as pool:
            return [*pool.map(partial(self._caption, attention, steering), images, features)]

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        self._chance = np.random.default_rng(seed)
        return nullcontext()

    def _features(self, image: Pending) -> Arrays:
        features = {"size": np.array([image.size], np.float32)}
        for view, backbone in self._backbones.items():
            stored = self._run.stored.views[view].dtype  # It was trained on values so rounded.
            outputs = backbone({"pixels": image.inputs[view][None]})
            features |= {name: x.astype(stored).astype(np.float32) for name, x in outputs.items()}
        return features

    def _caption(
        self, attention: bool, steering: Steering, image: Pending, features: Arrays
    ) -> Caption:
        run, graphs, settings = self._run, self._graphs, self._settings
        automaton, opening = steering.automaton(settings, run.codec), steering.start_with
        encoded = self._encoder(features)
        places, scores = (encoded.get(key, np.empty(0)).tolist() for key in ("names", "scores"))
        names = BestNames(places, scores, len(run.vocabulary))
        decoders = {
            direction: OnnxDecoder(direction, run.codec.special, names, encoded, steps, graphs.rows)
            for direction, steps in self._steps.items()
        }
        searched = (Stepper(d, decoders[d].start(), decoders[d].step) for d in self._searched)
        rules = Rules(settings, run.codec.special, graphs.predicts_ahead)
        found = (search(way, rules, self._chance, [names], automaton) for way in searched)
        [ranked] = rank([[h for [its] in found for h in its]], decoders, settings, run)
        [(log_probs, weights)] = decoders[ranked[0].direction].read([ranked[0].ids])
        [(view, how), *_] = graphs.views.items()
        info = replace(run.stored.views[view], shape=tuple(how["shape"]))
        placed = place_attention(view, info, weights, None, image.size) if attention else None
        return make_caption(run.codec, ranked, log_probs, placed, self.review_below, opening)


class Session:
    def __init__(self, path: Path, *, threads: int = 0) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime as runtime
        except ImportError as error:
            raise CaptionerError("an ONNX bundle needs: pip install onnxruntime") from error
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        # Left to choose, it counts the machine's cores, and pins a thread to each of them.
        options.intra_op_num_threads = threads or _usual_threads()
        options.log_severity_level = 4
        # Each session has its own threads, which must not spin while another works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            cause = str(error).strip().splitlines()[0][-200:]
            raise CaptionerError(f"{path}: cannot be loaded ({cause}); copy it again") from error
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self.outputs = [argument.name for argument in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """It takes the inputs that it knows."""
        outputs = self._session.run(None, {name: inputs[name] for name in self._inputs})
        return dict(zip(self.outputs, outputs, strict=True))


class OnnxDecoder:
    """One direction's decoder, `given` the encoder's outputs for one image."""

    def __init__(
        self,
        direction: Direction,
        ids: SpecialIds,
        names: BestNames,
        given: Arrays,
        steps: list[Session],
        rows: int,
    ) -> None:
        """The graphs step `rows` hypotheses. A second one mixes in Predict Forward's guess."""
        self.direction, self._plain, self._searching = direction, steps[0], steps[-1]
        self._ids, self._names, self._context, self._rows = ids, names, given, rows
        self._read: dict[TokenIds, list[np.ndarray]] = {}

    def start(self) -> Arrays:
        """The state of one hypothesis."""
        prefix = f"{self.direction}.state."
        return {name: x[:1] for name, x in self._context.items() if name.startswith(prefix)}

    def step(self, state: Arrays, parents: np.ndarray, tokens: np.ndarray) -> tuple[Any, Arrays]:
        """Log-probabilities [hypotheses, vocabulary], and the next state."""
        found, state = self._advance(self._searching, state, parents, tokens)
        return found["log_probs"], state

    def log_probs(self, sentences: Sequence[Sequence[TokenIds]]) -> np.ndarray:
        """[sentences], of the one image."""
        return np.array([tokens.sum() for tokens, _ in self.read(sentences[0])])

    def read(self, sentences: Sequence[TokenIds]) -> list[list[np.ndarray]]:
        """Log-probabilities [tokens] and attention [tokens, vectors], in reading order."""
        if new := [words for words in sentences if words not in self._read]:
            longest = max(map(len, new))
            targets = np.full((len(new), longest + 1), self._ids.end)  # [sentences, steps]
            for row, words in zip(targets, new, strict=True):
                row[: len(words)] = oriented(self._names.by_rank(words), self.direction)
            rows, steps = np.arange(len(new)), []
            state, parents, tokens = self.start(), 0 * rows, 0 * rows + self._ids.start
            for column in targets.T:
                found, state = self._advance(self._plain, state, parents, tokens)
                looked = found.get("attention", np.empty((len(new), 0)))
                steps.append((found["log_probs"][rows, column], looked))
                parents, tokens = rows, column
            log_probs, attention = (np.stack(part, 1) for part in zip(*steps, strict=True))
            for words, *both in zip(new, log_probs, attention, strict=True):
                end = len(words) + 1
                self._read[words] = [in_reading_order(part[:end], self.direction) for part in both]
        return [self._read[words] for words in sentences]

    def _advance(
        self, session: Session, state: Arrays, parents: np.ndarray, tokens: np.ndarray
    ) -> tuple[Arrays, Arrays]:
        """The outputs and the next state of any number of hypotheses, `rows` at a time."""
        calls = -(-len(tokens) // self._rows)
        parts = []
        for chosen in np.resize(np.arange(len(tokens)), (calls, self._rows)):
            own = {name: value[parents[chosen]] for name, value in state.items()}
            parts.append(session(self._context | own | {"tokens": tokens[chosen].astype(np.int64)}))
        found = {name: np.concatenate([p[name] for p in parts])[: len(tokens)] for name in parts[0]}
        return found, {name: found[f"next.{name}"] for name in state}


def _usual_threads() -> int:
    """As many as torch would take: one for each whole core that this process may use."""
    asked, cores = os.environ.get("OMP_NUM_THREADS", ""), psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return (int(asked) if asked.isdecimal() else 0) or min(cores, allowed)
