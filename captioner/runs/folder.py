"""What a run's folder says of itself. This imports no torch, and executes no model's code."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from captioner.data.caption_files import Columns
from captioner.data.splits import Listing, Overlaps, Splits
from captioner.metrics.cider import CiderD
from captioner.names.lists import NameList, read_names
from captioner.runs.record import RECORD_NAME, read_record
from captioner.runs.tensors import read_note
from captioner.stages import STAGES, Stage
from captioner.text.codec import WORDS, Codec, Lexicon, WordCodec
from captioner.text.subwords import SubwordCodec
from captioner.text.vocabulary import Vocabulary
from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Format
from extract.base.paths import PathLike, as_paths

VOCABULARY_NAME = "vocabulary.json"
FREQUENCIES_NAME = "frequencies.json"
SUBWORDS_NAME = "subwords.json"
OVERLAPS_NAME = "overlaps.json"
ADDED_NAMES = "names"  # a bundle's folder for the list that --names made
PRETRAINED = "language_model"  # among a record's sources, and a bundle's folder for its copy
LOG_NAME = "log.jsonl"
GRAPHS_NAME = "graphs.jsonl"  # of the training captions, where a stage learns from those
MIXED_SCORE = "best_by"  # among a validation's scores, where that setting is not just CIDEr-D

OVERLAPS = Format("captioner-run-overlaps")

Built = TypeVar("Built")
ModelFiles = PathLike | Iterable[PathLike] | None  # the Python files of outside models
RunPaths = PathLike | Iterable[PathLike]  # several are an ensemble

# The runs that come with the package, and what a user is told on loading each.
NOTICES = {
    "everyday": (
        "Using the everyday model: it is small, and can name things that are not there. --names "
        "gives it your own things, and `captioner train` makes your own model, for --run."
    ),
    "starter": (
        "Using the starter model: it is small, for research use, and knows little beyond people "
        "and dogs outdoors. `captioner train` makes your own, for --run."
    ),
}
DEFAULT_RUN = "everyday"
FOLDERS = {name: Path(__file__).parents[1] / name for name in NOTICES}


def run_paths(runs: RunPaths) -> list[Path]:
    if not (paths := as_paths(runs)):
        raise SettingsError("name at least one run")
    return paths


class RunFolder:
    def __init__(
        self, path: PathLike, *, names: PathLike | None = None, only_names: bool = False
    ) -> None:
        """`path` is a folder, or a bundled run: `everyday` or `starter`.

        `names` is a user's list. It joins the run's own, or with `only_names` replaces it.
        """
        if only_names and not names:
            raise SettingsError("--only-names needs --names FILE")
        self.path, self._user_names = locate_run(path), (names, only_names)
        self.stored = read_record(self.path)
        self._tokens = self._read(VOCABULARY_NAME, _strings)
        self._data = self.stored.settings["data"]

    @staticmethod
    def exists(path: PathLike) -> bool:
        return (locate_run(path) / RECORD_NAME).is_file()

    @property
    def bundled(self) -> bool:
        """Whether it came with the package. Nothing is written into such a run."""
        return bundled_name(self.path) is not None

    @cached_property
    def codec(self) -> Codec:
        if self._data["codec"] == WORDS:
            codec: Codec = WordCodec(self._data["language"], self.stored.keeps_currency)
        else:
            codec = SubwordCodec.read(self.path / SUBWORDS_NAME)
        return codec.with_tokens(self._tokens).with_names(self.names.names if self.names else ())

    @cached_property
    def own_names(self) -> NameList | None:
        """The list that it was trained with."""
        return NameList.read(self.path) if self.stored.settings["model"]["names"] else None

    @cached_property
    def names(self) -> NameList | None:
        """The list that it writes from."""
        own, (path, replaces) = self.own_names, self._user_names
        if path and not own:
            raise SettingsError(f"{self.path}: was trained without model.names, so it takes none")
        if not (own and (path or (self.path / ADDED_NAMES).exists())):
            return own
        if not path:
            return NameList.read(self.path / ADDED_NAMES)
        view = self.stored.views[self.stored.settings["model"]["names"]]
        theirs = NameList.encoded(read_names(Path(path)), view)
        return theirs if replaces else theirs.joined(own)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.codec.vocabulary

    @cached_property
    def cider(self) -> CiderD[int]:
        """CIDEr-D on the `lexicon`'s ids, with the training split's document frequencies."""
        return self._read(FREQUENCIES_NAME, lambda data: CiderD(data["ngrams"], data["images"]))

    @cached_property
    def lexicon(self) -> Lexicon:
        if self.codec.writes_words:
            return Lexicon(self.codec)
        words = self._read(FREQUENCIES_NAME, lambda stored: _strings(stored["words"]))
        return Lexicon(self.codec, words, self._data["language"])

    @cached_property
    def overlaps(self) -> Overlaps:
        if not (path := self.path / OVERLAPS_NAME).exists():
            return Overlaps()
        with OVERLAPS.reading(path) as data:
            return Overlaps(dict(data["copies"]), dict(data["used"]))

    def splits(self, captions: Path, columns: Columns) -> Splits:
        """The run's own caption file, wherever it is now, divided as in training."""
        listing = Listing(self.stored.inputs | {"captions": captions}, columns)
        return listing.divide(self._data["split_seed"], self.overlaps, self._data["min_to_split"])

    def find_input(self, name: str, given: PathLike | None = None) -> Path:
        """One of the files that it was trained on, such as "captions", unless one is `given`."""
        if given:
            return Path(given)
        if (path := self.stored.inputs.get(name)) is None:
            raise CaptionerError(f"{self.path}: comes without its {name}; pass --{name}")
        if not path.exists():
            raise CaptionerError(f"{self.path}: its {name} are no longer at {path}; pass --{name}")
        return path

    def weights_path(self, stage: str) -> Path:
        return self.path / f"{stage}.safetensors"

    def state_path(self, stage: str) -> Path:
        return self.path / f"{stage}.state.safetensors"

    def stages(self) -> dict[Stage, dict[str, Any]]:
        """For each stage that has weights: their step, epoch and validation scores."""
        paths = {stage: self.weights_path(stage) for stage in STAGES}
        notes = {stage: read_note(path) for stage, path in paths.items() if path.exists()}
        return {stage: {k: v for k, v in n.items() if k != "crc"} for stage, n in notes.items()}

    def choose_stage(self, stage: str | None = None) -> Stage:
        """The stage named, or by default the better on validation."""
        if stage is not None and stage not in STAGES:
            raise SettingsError(f"no stage is called {stage!r}; choose from {', '.join(STAGES)}")
        stages = self.stages()
        offered = [name for name in stages if stage in (None, name)]
        if not offered:
            wanted = f"{stage} weights" if stage else "weights"
            raise CaptionerError(f"{self.path}: has no {wanted} yet; run `train` on it")
        scores = {name: stages[name]["scores"] for name in offered}
        return max(offered, key=lambda name: scores[name].get(MIXED_SCORE, scores[name]["CIDEr"]))

    def review_below(self, stage: str | None = None) -> float | None:
        """The confidence under which a fifth of its validation captions lay, if it noted that."""
        return self.stages()[self.choose_stage(stage)].get("review_below")

    def log(self) -> list[dict[str, Any]]:
        path = self.path / LOG_NAME
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # whole lines only
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise CaptionerError(f"{path}: damaged ({error}); remove the broken line") from error

    def describe(self) -> dict[str, Any]:
        """What `inspect` shows."""
        written = self.stored.to_json(self.path)
        shown = ("model", "size", "origin", "command", "package_version", "word_vectors", "views")
        return {
            "kind": "run",
            "version": self.stored.version,
            **{key: written[key] for key in (*shown, "settings", "tuned", "sources")},
            "inputs": {name: str(path) for name, path in self.stored.inputs.items()},
            "columns": {role: name for role, name in written["columns"].items() if name},
            "words": len(self._tokens),
            "stages": self.stages(),
        }

    def _read(self, name: str, build: Callable[[Any], Built]) -> Built:
        """What `build` makes of one of the run's JSON files."""
        try:
            return build(json.loads((self.path / name).read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise CaptionerError(f"{self.path / name}: damaged ({error})") from error


def _strings(words: Any) -> list[str]:
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise ValueError("not a list of words")
    return words


def locate_run(path: PathLike) -> Path:
    """A bundled run's name stands for it, unless the current folder has a run of that name."""
    path = Path(path)
    return path if (path / RECORD_NAME).exists() else FOLDERS.get(str(path), path)


def bundled_name(path: Path) -> str | None:
    return next((name for name, at in FOLDERS.items() if at.resolve() == path.resolve()), None)
