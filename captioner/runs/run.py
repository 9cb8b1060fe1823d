"""A run together with its model's code: typed settings, and weights that can be loaded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from captioner.decoding.settings import DecodeSettings
from captioner.models import (
    CaptionModel,
    ModelSettings,
    Sizes,
    installed_architectures,
    load_architecture,
)
from captioner.models.fast import speed_up
from captioner.models.naming import with_names
from captioner.recipes import TrainSettings
from captioner.runs.folder import (
    PRETRAINED,
    ModelFiles,
    RunFolder,
)
from captioner.runs.record import RECORD_NAME, RunRecord
from captioner.runs.tensors import read_tensors
from captioner.stages import Stage
from captioner.text.tokenizer import TOKENIZER_VERSION
from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Json
from extract.base.paths import PathLike, as_paths, sha256_of
from extract.base.plugins import Plugin, names_a_file
from extract.base.settings import flatten, with_changes
from extract.networks.pretrained import Pretrained


class Run(RunFolder):
    def __init__(
        self,
        path: PathLike,
        *,
        model_file: ModelFiles = None,
        allow_edited: bool = False,
        names: PathLike | None = None,
        only_names: bool = False,
    ) -> None:
        """`model_file` is the Python file of an outside model that is not installed.

        Of several, the run takes its own. A run of one of our models takes none.
        Code that has changed since training is refused, unless `allow_edited`.
        """
        super().__init__(path, names=names, only_names=only_names)
        if (theirs := self.stored.tokenizer_version) != TOKENIZER_VERSION:
            raise CaptionerError(
                f"{self.path / RECORD_NAME}: its words are from tokenizer {theirs}, and this "
                f"release has {TOKENIZER_VERSION}; use the release that trained it"
            )
        self._code = _find_code(self.path, self.stored, model_file)
        if self._code.origin.get("sha256") != self.stored.origin.get("sha256") and not allow_edited:
            raise CaptionerError(
                f"{self._code.module.__file__} has changed since {self.path} was trained with it; "
                "restore it, or pass --allow-edited to run the old weights in the new code"
            )
        defaults = TrainSettings(model=self._code.module.Settings())
        self.settings = with_changes(defaults, self.stored.settings, self.path / RECORD_NAME)
        stored = cast(RunRecord[TrainSettings], self.stored)
        self.record = replace(stored, settings=self.settings)

    @property
    def sizes(self) -> Sizes:
        record, labels = self.record, len(self.record.labels.get("graphs", ()))
        of_tokens = self.codec.special, self.codec.spellings(), self.pretrained
        return Sizes(len(self.vocabulary), record.views, record.word_vectors, labels, *of_tokens)

    @property
    def pretrained(self) -> str:
        """Where any language model is: in the bundle, or where training found it."""
        if not (name := self.settings.model.pretrained):
            return ""
        if (copy := self.path.absolute() / PRETRAINED).is_dir():
            return str(copy)
        return Pretrained.pinned(name, self.record.sources[PRETRAINED])

    def new_model(self) -> CaptionModel:
        return self._with_lists(self._build(self.settings.model, self.sizes))

    def outline(self, settings: ModelSettings, sizes: Sizes) -> CaptionModel:
        """A model of this run's architecture, whose weights may have nothing but their shapes."""
        device = torch.device("meta" if self._saves_every_tensor else "cpu")  # meta draws nothing
        with device, _NoDrawsOnMeta(), torch.random.fork_rng([]):
            return self._build(settings, sizes)

    def load_model(self, stage: str, device: torch.device | None = None) -> CaptionModel:
        model = self.outline(self.settings.model, self.sizes)
        weights, _ = read_tensors(self.weights_path(stage))
        weights = {k: v.float() if v.is_floating_point() else v for k, v in weights.items()}
        try:
            model.load_saved_weights(weights, assign=self._saves_every_tensor)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise CaptionerError(f"{self.weights_path(stage)}: not this run's: {cause}") from error
        return self._with_lists(model).to(device).eval()

    def recipe_decoding(self, stage: str) -> DecodeSettings:
        """What training validates with."""
        if stage == "scst" and self.settings.scst.lookahead >= 0:
            return replace(self.settings.decode, lookahead=self.settings.scst.lookahead)
        return self.settings.decode

    def decoding(self, stage: Stage, changes: Mapping[str, Any] | None = None) -> DecodeSettings:
        """The recipe's, then a saved sweep's choice, then `changes` (`beam` or `decode.beam`)."""
        changes = {k.removeprefix("decode."): v for k, v in flatten(changes or {}).items()}
        return with_changes(self.recipe_decoding(stage), self.record.tuned.get(stage, {}) | changes)

    def _build(self, settings: ModelSettings, sizes: Sizes) -> CaptionModel:
        return speed_up(with_names(self._code.module.Model(settings, sizes), settings, sizes))

    def _with_lists(self, model: CaptionModel) -> CaptionModel:
        if self.names:
            model.namer.use(self.codec, self.own_names, self.names)
        return model

    @property
    def _saves_every_tensor(self) -> bool:
        """An outside model may hold others, as may one that chooses its `saved_weights`."""
        chooses = self._code.module.Model.saved_weights is not CaptionModel.saved_weights
        return not (self.record.origin or chooses)


class _NoDrawsOnMeta(TorchFunctionMode):
    """To draw nothing from a normal distribution, torch imports its compiler: over a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def _find_code(run: Path, record: RunRecord[Json], model_file: ModelFiles) -> Plugin:
    """Ours, installed, or in a file that the caller names. The record only chooses among those."""
    name, origin = record.architecture, record.origin
    named = [path.expanduser() for path in as_paths(model_file or [])]
    for path in named:
        if not (names_a_file(path.name) and path.is_file()):
            raise SettingsError(f"--model {path}: is not a Python file; a run knows its own model")
    if names_a_file(name):
        raise CaptionerError(f"{run / RECORD_NAME}: damaged (its architecture is {name!r})")
    if not origin:
        return load_architecture(name)
    same = [path for path in named if sha256_of(path) == origin.get("sha256")]
    if fitting := same or [path for path in named if path.stem == name]:
        return load_architecture(str(fitting[0]))
    if name in installed_architectures():
        return load_architecture(name)
    source = origin.get("file") or f"the package {origin.get('package')}"
    raise CaptionerError(
        f"{run}: its model's code came from {source}, and a run executes nothing unasked; "
        f"if you trust that code, install it or name it with --model {name}.py"
    )
