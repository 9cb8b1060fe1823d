"""ONNX Runtime, and a decoder that runs on it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.decoding.hypotheses import in_reading_order
from captioner.text.directions import Direction, TokenIds, oriented
from captioner.text.vocabulary import END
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


class Session:
    def __init__(self, path: Path, *, threads: int = 0) -> None:
        """With no `threads`, it takes as many as torch would."""
        runtime = import_onnxruntime()
        options, usual = runtime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = threads or (int(usual) if usual.isdecimal() else 0)
        options.log_severity_level = 4
        # Each session has its own threads, which must not spin while another works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            cause = str(error).strip().splitlines()[0][-200:]
            raise CaptionerError(f"{path}: cannot be loaded ({cause}); copy it again") from error
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self._outputs = [argument.name for argument in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """It takes the inputs that it knows."""
        outputs = self._session.run(None, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))


class OnnxDecoder:
    """One direction's decoder, which has seen one image."""

    def __init__(
        self, direction: Direction, encoded: Arrays, plain: Session, searching: Session, rows: int
    ) -> None:
        """The graphs step `rows` hypotheses. `searching` may mix in Predict Forward's guess."""
        self.direction, self._plain, self._searching, self._rows = direction, plain, searching, rows
        self._context = encoded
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
            targets = np.full((len(new), 1 + max(map(len, new))), END)  # [sentences, steps]
            for row, words in zip(targets, new, strict=True):
                row[: len(words)] = oriented(words, self.direction)
            rows, steps = np.arange(len(new)), []
            state, parents, tokens = self.start(), 0 * rows, 0 * rows + END
            for column in targets.T:
                found = self._advance(self._plain, state, parents, tokens)
                steps.append((found["log_probs"][rows, column], found["attention"]))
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
