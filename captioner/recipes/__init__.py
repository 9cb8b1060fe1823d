"""Each model's settings at each size, one TOML file a model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from captioner.models import (
    CaptionModel,
    Sizes,
    architecture,
    installed_architectures,
    load_architecture,
)
from captioner.models.fast import speed_up
from captioner.recipes.settings import TrainSettings as TrainSettings
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.plugins import names_a_file
from extract.base.settings import read_settings_file, with_changes

OWN = "own"  # the size for one's own captions
# Each size, with those that it is made of: a later one changes an earlier.
_LINEAGE = {
    "paper": ("paper",),
    "medium": ("small", "medium"),
    "small": ("small",),
    OWN: ("small", OWN),
}
SIZES = tuple(_LINEAGE)
_FOLDER, _SUFFIX = Path(__file__).parent, ".toml"


@dataclass(frozen=True)
class Recipe:
    name: str  # what a run calls the model
    size: str
    architecture: str  # the name of the module that defines the model
    settings: TrainSettings
    origin: dict[str, str] = field(default_factory=dict)  # of that module; empty for ours
    named: frozenset[str] = frozenset()  # the keys that a user's own file sets for this size

    @property
    def model_type(self) -> type[CaptionModel]:
        return architecture(self.origin.get("file", self.architecture)).Model

    @property
    def reads_graphs(self) -> bool:
        """Whether any stage that will be trained learns from sentence graphs."""
        losses, stages = self.model_type.own_losses, self.settings.pretrain.values()
        return any(s.epochs and s.loss in losses and losses[s.loss].reads_graphs for s in stages)

    def builds(self, record: Any) -> bool:
        """Whether a run's record is of this architecture, and not of a namesake."""
        return (self.architecture, bool(self.origin)) == (record.architecture, bool(record.origin))

    def made(self, record: Any) -> bool:
        return (self.name, self.size) == (record.model, record.size) and self.builds(record)

    def new_model(self, sizes: Sizes) -> CaptionModel:
        return speed_up(self.model_type(self.settings.model, sizes))


def model_names() -> list[str]:
    """Ours, and those that installed packages offer."""
    return sorted({*_our_recipes(), *installed_architectures()})


def model_name(model: PathLike) -> str:
    """What a run calls the model that `--model` names."""
    return Path(model).stem if _is_file(os.fspath(model)) else os.fspath(model)


def load_recipe(model: PathLike, size: str) -> Recipe:
    """`model` is one of `model_names()`, a model's Python file, or a recipe's TOML file."""
    model, ours = os.fspath(model), _our_recipes()
    if not (model in ours or _is_file(model) or model in installed_architectures()):
        raise SettingsError(
            f"no model is called {model!r}; choose from {', '.join(model_names())}, "
            "or name a .py or .toml file"
        )
    if size not in SIZES:
        raise SettingsError(f"no size is called {size!r}; choose from {', '.join(SIZES)}")
    if model in ours or model.endswith(_SUFFIX):
        path = ours.get(model) or Path(model).expanduser()
        name, changes = _read(path, size)
        if name is None or names_a_file(name):
            raise SettingsError(
                f"{path}: needs `extends` or `architecture`, with the name of a model that is "
                "ours or installed; for one in a Python file, give --model that file"
            )
        code = load_architecture(name)
    else:  # A module of someone else's, whose recipe, if it has one, stands beside it.
        name, code = model_name(model), load_architecture(model)
        path = Path(str(code.module.__file__)).with_suffix(_SUFFIX)
        changes = _read(path, size)[1] if path.exists() else _merged({}, size, common=True)
    settings = with_changes(TrainSettings(model=code.module.Settings()), changes, path)
    own = read_settings_file(path) if model not in ours and path.exists() else {}
    named = frozenset(_table(own, "all") | _table(own, size))
    return Recipe(model_name(model), size, name, settings, code.origin, named)


def teaching_changes() -> dict[str, Any]:
    return read_settings_file(_FOLDER / f"_teaching{_SUFFIX}")


def _read(path: Path, size: str) -> tuple[str | None, dict[str, Any]]:
    """A file names its `architecture`, or `extends` one of ours; `[all]` serves every size."""
    values = read_settings_file(path)
    name, parent = values.pop("architecture", None), values.pop("extends", None)
    changes: dict[str, Any] = {}
    if parent is not None:
        if not isinstance(parent, str) or parent not in (ours := _our_recipes()):
            raise SettingsError(
                f"{path}: extends {parent!r}; choose from {', '.join(sorted(_our_recipes()))}"
            )
        inherited, changes = _read(ours[parent], size)
        name = name or inherited
    for key in values:
        if not key.startswith(tuple(f"{table}." for table in ("all", *SIZES))):
            tables = ", ".join(f"[{table}]" for table in SIZES)
            raise SettingsError(f"{path}: {key} must stand under [all], or one of {tables}")
    return name and str(name), changes | _merged(values, size, common=parent is None)


def _merged(values: dict[str, Any], size: str, *, common: bool) -> dict[str, Any]:
    """A file's tables for `size`, each after what all models have in `common` at that size."""
    changes: dict[str, Any] = {}
    for step in _LINEAGE[size]:
        shared = _FOLDER / f"_{step}{_SUFFIX}"
        of_step = read_settings_file(shared) if common and shared.exists() else {}
        # `[all]` beats what is common, and gives way to the file's own table of an earlier size.
        changes = _table(values, "all") | changes | of_step
        changes |= {key: value for key, value in _table(values, "all").items() if key in of_step}
        changes |= _table(values, step)
    return changes


def _table(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {k.removeprefix(f"{name}."): v for k, v in values.items() if k.startswith(f"{name}.")}


def _our_recipes() -> dict[str, Path]:
    return {path.stem: path for path in _FOLDER.glob(f"[!_]*{_SUFFIX}")}


def _is_file(model: str) -> bool:
    return names_a_file(model) or model.endswith(_SUFFIX)
