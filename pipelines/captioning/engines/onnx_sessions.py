"""ONNX Runtime, and a decoder that runs on it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from captioner.decoding.hypotheses import in_reading_order
from captioner.text.directions import Direction, TokenIds, oriented
from captioner.text.vocabulary import SpecialIds
from extract.base.errors import CaptionerError

Arrays = dict[str, np.ndarray]


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise CaptionerError(
            "an ONNX bundle needs ONNX Runtime: pip install onnxruntime"
        ) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _usual_threads() -> int:
    """As many as torch would take: one for each whole core that this process may use."""
    asked, cores = os.environ.get("OMP_NUM_THREADS", ""), psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return (int(asked) if asked.isdecimal() else 0) or min(cores, allowed)


class Session:
    def __init__(self, path: Path, *, threads: int = 0) -> None:
        runtime = import_onnxruntime()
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
    """One direction's decoder, which has seen one image."""

    def __init__(
        self,
        direction: Direction,
        ids: SpecialIds,
        encoded: Arrays,
        steps: list[Session],
        rows: int,
    ) -> None:
        """The graphs step `rows` hypotheses. A second one mixes in Predict Forward's guess."""
        self.direction, self._plain, self._searching = direction, steps[0], steps[-1]
        self._ids, self._context, self._rows = ids, encoded, rows
        self._start = {k: v for k, v in encoded.items() if k.startswith(f"{direction}.state.")}
        self._read: dict[TokenIds, tuple[np.ndarray, np.ndarray]] = {}

    def start(self) -> Arrays:
        """The state of one hypothesis."""
        return {name: value[:1] for name, value in self._start.items()}

    def step(self, state: Arrays, parents: np.ndarray, tokens: np.ndarray) -> tuple[Any, Arrays]:
        """Log-probabilities [hypotheses, vocabulary], and the next state."""
        found = self._advance(self._searching, state, parents, tokens)
        return found["log_probs"], self._state_in(found)

    def log_probs(self, sentences: Sequence[Sequence[TokenIds]]) -> np.ndarray:
        """[sentences], of the one image."""
        return np.array([tokens.sum() for tokens, _ in self.read(sentences[0])])

    def read(self, sentences: Sequence[TokenIds]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Log-probabilities [tokens] and attention [tokens, vectors], in reading order."""
        if new := [words for words in sentences if words not in self._read]:
            targets = np.full(
                (len(new), 1 + max(map(len, new))), self._ids.end
            )  # [sentences, steps]
            for row, words in zip(targets, new, strict=True):
                row[: len(words)] = oriented(words, self.direction)
            rows, steps = np.arange(len(new)), []
            state, parents, tokens = self.start(), 0 * rows, 0 * rows + self._ids.start
            for column in targets.T:
                found = self._advance(self._plain, state, parents, tokens)
                looked = found.get("attention", np.empty((len(new), 0)))
                steps.append((found["log_probs"][rows, column], looked))
                state, parents, tokens = self._state_in(found), rows, column
            log_probs, attention = (np.stack(part, 1) for part in zip(*steps, strict=True))
            for words, own, looked in zip(new, log_probs, attention, strict=True):
                end, way = len(words) + 1, self.direction
                self._read[words] = (
                    in_reading_order(own[:end], way),
                    in_reading_order(looked[:end], way),
                )
        return [self._read[words] for words in sentences]

    def _advance(
        self, session: Session, state: Arrays, parents: np.ndarray, tokens: np.ndarray
    ) -> Arrays:
        """Any number of hypotheses, `rows` at a time."""
        calls = -(-len(tokens) // self._rows)
        parts = []
        for chosen in np.resize(np.arange(len(tokens)), (calls, self._rows)):
            own = {name: value[parents[chosen]] for name, value in state.items()}
            parts.append(session(self._context | own | {"tokens": tokens[chosen].astype(np.int64)}))
        return {name: np.concatenate([p[name] for p in parts])[: len(tokens)] for name in parts[0]}

    def _state_in(self, outputs: Arrays) -> Arrays:
        return {name: outputs[f"next.{name}"] for name in self._start}
