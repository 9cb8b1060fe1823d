"""A run together with its model's code: typed settings, and weights that can be loaded."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from captioner.decoding import DecodeSettings
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.fast import speed_up
from captioner.recipes import Stage, TrainSettings
from captioner.runs.folder import (
    FREQUENCIES_NAME,
    SUBWORDS_NAME,
    VOCABULARY_NAME,
    ModelFiles,
    RunFolder,
)
from captioner.runs.model_code import find_code, with_typed_settings
from captioner.runs.record import RECORD_NAME, RunRecord
from captioner.runs.tensors import read_tensors
from captioner.text.codec import CODEC_VERSION
from captioner.text.subwords import SubwordCodec
from captioner.text.tokenizer import TOKENIZER_VERSION
from captioner.text.vocabulary import Vocabulary
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError
from extract.base.files import atomic_write
from extract.base.paths import PathLike
from extract.base.settings import flatten, with_changes

logger = logging.getLogger(__name__)


class DocumentFrequencies(Protocol):
    """In how many of the training images each n-gram of ids occurs, where in more than one."""

    @property
    def images(self) -> int: ...

    def frequencies(self) -> Iterable[tuple[Sequence[int], int]]: ...


class Run(RunFolder):
    def __init__(self, path: PathLike, *, model_file: ModelFiles = None) -> None:
        """`model_file` is the Python file of an outside model that is not installed.

        Of several, the run takes its own. A run of one of our models takes none.
        """
        super().__init__(path)
        self._code = find_code(self.path, self.stored, model_file)
        self.record = with_typed_settings(self.path, self.stored, self._code)
        self.settings = self.record.settings
        self._check_tokenizer()

    @classmethod
    @collector_paused()
    def create(
        cls,
        path: Path,
        record: RunRecord[TrainSettings],
        vocabulary: Vocabulary,
        cider: DocumentFrequencies,
        *,
        model_file: ModelFiles = None,
        subwords: SubwordCodec | None = None,
        lexicon: Vocabulary | None = None,
    ) -> "Run":
        """`run.json` comes last: a folder without it is not yet a run.

        With `subwords`, the ids in `cider` are those of the `lexicon`.
        """
        frequencies = {"images": cider.images, "ngrams": sorted(cider.frequencies())}
        if subwords and lexicon:
            frequencies["words"] = lexicon.words
            with atomic_write(path / SUBWORDS_NAME) as file:
                file.write(subwords.to_json().encode())
        for name, content in {
            VOCABULARY_NAME: vocabulary.words,
            FREQUENCIES_NAME: frequencies,
        }.items():
            with atomic_write(path / name) as file:
                text = json.dumps(content, separators=(",", ":"), check_circular=False)
                file.write(text.encode())
        record.write(path)
        return cls(path, model_file=model_file)

    @property
    def sizes(self) -> Sizes:
        record, labels = self.record, len(self.record.labels.get("graphs", ()))
        return Sizes.of(
            len(self.vocabulary), record.views, record.word_vectors, labels, self.vocabulary.special
        )

    def new_model(self) -> CaptionModel:
        return speed_up(self._code.module.Model(self.settings.model, self.sizes))

    def outline(self, settings: ModelSettings, sizes: Sizes) -> CaptionModel:
        """A model of this run's architecture, whose weights may have nothing but their shapes."""
        # Building on no device skips drawing weights, but leaves a tensor that is not saved empty.
        device = torch.device("cpu" if self.record.origin else "meta")
        with device, _NoDrawsOnMeta(), torch.random.fork_rng([]):
            return speed_up(self._code.module.Model(settings, sizes))

    def load_model(self, stage: str, device: torch.device | None = None) -> CaptionModel:
        model = self.outline(self.settings.model, self.sizes)
        weights, _ = read_tensors(self.weights_path(stage))
        weights = {k: v.float() if v.is_floating_point() else v for k, v in weights.items()}
        try:
            model.load_state_dict(weights, assign=not self.record.origin)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise CaptionerError(f"{self.weights_path(stage)}: not this run's: {cause}") from error
        return model.to(device).eval()

    def recipe_decoding(self, stage: str) -> DecodeSettings:
        """What training validates with."""
        if stage == "scst" and self.settings.scst.lookahead >= 0:
            return replace(self.settings.decode, lookahead=self.settings.scst.lookahead)
        return self.settings.decode

    def decoding(self, stage: Stage, changes: Mapping[str, Any] | None = None) -> DecodeSettings:
        """The recipe's, then a saved sweep's choice, then `changes` (`beam` or `decode.beam`)."""
        changes = {k.removeprefix("decode."): v for k, v in flatten(changes or {}).items()}
        return with_changes(self.recipe_decoding(stage), self.record.tuned.get(stage, {}) | changes)

    def _check_tokenizer(self) -> None:
        """An earlier one's words still make captions. Training refuses to go on with them."""
        if self.record.codec_version > CODEC_VERSION:
            raise CaptionerError(f"{self.path / RECORD_NAME}: its codec is a later one; upgrade")
        theirs = self.record.tokenizer_version
        fact = f"its words are from tokenizer {theirs}, and this release has {TOKENIZER_VERSION}"
        if theirs > TOKENIZER_VERSION:
            raise CaptionerError(f"{self.path / RECORD_NAME}: {fact}; upgrade")
        if theirs < TOKENIZER_VERSION:
            logger.warning("%s: %s, so its scores may differ from before", self.path, fact)


class _NoDrawsOnMeta(TorchFunctionMode):
    """To draw nothing from a normal distribution, torch imports its compiler: over a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})
