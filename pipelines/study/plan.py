"""Reading a plan: its inputs, the rows of its table, and the claims that those test."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from captioner.recipes import Recipe, load_recipe
from captioner.runs import RunFolder
from captioner.stages import STAGES
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.settings import flatten, read_toml, with_changes

FOR_ALL = ("features", "captions", "val_captions", "test_captions")
ON_REQUEST = ("text", "glove", "relations", "graphs")  # for the rows that name them in `reads`

_NEED_JAVA = ("meteor", "spice")  # and minutes, so they are kept for the test split
_SHIPPED = Path(__file__).parent / "plans"
_NAME = re.compile(r"[a-z0-9][a-z0-9_.=+-]{0,119}")
# Each key's type. One in brackets is a list of that.
_PLAN: dict[str, Any] = {"version": int, "seeds": [int], "baseline": str, "metrics": [str]}
_PLAN |= dict.fromkeys(("inputs", "all", "rows", "claims"), dict)
_ALL: dict[str, Any] = {"size": str, "settings": dict}
_ROW = _ALL | dict.fromkeys(("title", "model", "init", "stage"), str)
_ROW |= {"reads": [str], "runs": [str], "seeds": [int], "sweep": dict, "all_seeds": bool}
_WORDS = {int: "a whole number", str: "text", dict: "a table", bool: "true or false"}


@dataclass(frozen=True)
class Row:
    """One configuration. It trains a run for each seed, or scores those of other rows."""

    name: str
    title: str
    seeds: tuple[int, ...]
    model: str | None = None
    size: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    base: "Row | None" = None  # whose run of the same seed it starts from
    init: str | None = None  # or else any run
    reads: tuple[str, ...] = ()
    runs: tuple["Row", ...] = ()  # the rows that it scores; several are an ensemble
    all_seeds: bool = False  # every seed of those is in one ensemble
    stage: str | None = None
    choices: tuple[dict[str, Any], ...] = ({},)  # decoding settings, of which validation picks one

    @property
    def trainers(self) -> tuple["Row", ...]:
        """The rows whose runs it scores."""
        return self.runs or (self,)

    @property
    def lineage(self) -> list["Row"]:
        """The rows that it starts from, and then itself."""
        return [*self.base.lineage, self] if self.base else [self]

    @cached_property
    def recipe(self) -> Recipe:
        """With the row's settings, and with its model and size as `train` would choose them."""
        model, size = "", "paper"
        if init := self.lineage[0].init:
            if not RunFolder.exists(init):
                raise SettingsError(f"init is {init!r}, which is no earlier row, and no run")
            record = RunFolder(init).stored
            model, size = record.model, record.size
        recipe = load_recipe(self.model or model, self.size or size)
        return replace(recipe, settings=with_changes(recipe.settings, self.settings))

    @property
    def files(self) -> list[Path]:
        """The user's own that may define its model."""
        model = Path(self.model or "model")
        return [model, model.with_suffix(".toml")] if model.suffix in (".py", ".toml") else []


@dataclass(frozen=True)
class Plan:
    path: Path
    inputs: dict[str, Path]
    rows: dict[str, Row]
    metrics: tuple[str, ...]
    baseline: str | None
    claims: dict[str, list[tuple[str, str]]]  # each pair of rows is (with, without)

    def metrics_of(self, split: str) -> list[str]:
        return [name for name in self.metrics if split == "test" or name not in _NEED_JAVA]

    def inputs_of(self, row: Row) -> dict[str, Path]:
        """Those that it trains with."""
        for name in ("features", "captions", *row.reads):
            if name not in self.inputs:
                option = f"--{name} " if name in FOR_ALL else f"--input {name}="
                raise SettingsError(f"{self.path}: needs its {name}; pass {option}PATH")
        return {name: at for name, at in self.inputs.items() if name in (*FOR_ALL, *row.reads)}


def shipped_plans() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_plan(plan: PathLike, inputs: Mapping[str, PathLike | None] | None = None) -> Plan:
    """`plan` is a file or one of `shipped_plans()`. `inputs` take the place of its own."""
    path = _SHIPPED / f"{plan}.toml" if str(plan) in shipped_plans() else Path(plan)
    table = read_toml(path)
    try:
        return _plan(path, table, {name: Path(at) for name, at in (inputs or {}).items() if at})
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _plan(path: Path, table: dict[str, Any], given: dict[str, Path]) -> Plan:
    _check(table, _PLAN, "")
    if table.get("version", 1) != 1:
        raise SettingsError(f"version {table['version']} is for a later release; upgrade")
    own, common = table.get("inputs", {}), table.get("all", {})
    _check(own | dict.fromkeys(given, ""), dict.fromkeys(FOR_ALL + ON_REQUEST, str), "inputs.")
    _check(common, _ALL, "all.")
    inputs = {name: path.parent / Path(at).expanduser() for name, at in own.items()} | given
    inputs = {name: at.absolute() for name, at in inputs.items()}  # for other processes
    rows: dict[str, Row] = {}
    for name, entry in table.get("rows", {}).items():
        _check({name: entry}, {name: dict}, "rows.")
        _check(entry, _ROW, f"rows.{name}.")
        seeds = tuple(table.get("seeds", [0]))
        for row in _swept(_row(name, entry, common, seeds, rows, path.absolute().parent), entry):
            if row.name in rows or not _NAME.fullmatch(row.name):
                raise SettingsError(
                    f"rows.{row.name}: a row's name is a folder's too, so it must be unique, "
                    "short, and of lower-case letters, digits and hyphens"
                )
            rows[row.name] = row
    if not rows:
        raise SettingsError("has no rows; add one such as [rows.updown]")
    claims = {text: _pairs(text, pairs, rows) for text, pairs in table.get("claims", {}).items()}
    baseline = _known(table["baseline"], rows, "baseline") if "baseline" in table else None
    metrics = tuple(dict.fromkeys([*table.get("metrics", ["bleu", "rouge"]), "cider"]))
    return Plan(path, inputs, rows, metrics, baseline, claims)


def _row(
    name: str,
    entry: Mapping[str, Any],
    common: Mapping[str, Any],
    seeds: tuple[int, ...],
    earlier: Mapping[str, Row],
    folder: Path,
) -> Row:
    place, settings = f"rows.{name}", flatten(entry.get("settings", {}))
    runs = tuple(earlier[_known(run, earlier, f"{place}.runs")] for run in entry.get("runs", ()))
    init, model = entry.get("init", ""), entry.get("model")
    parents = [*runs, base] if (base := earlier.get(init)) else runs
    seeds = tuple(entry.get("seeds", parents[0].seeds if parents else seeds))
    if not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise SettingsError(f"{place}: its seeds must be distinct, not negative, and at least one")
    for parent in parents:
        if parent.runs or not set(seeds) <= set(parent.seeds):
            raise SettingsError(
                f"{place}: {parent.name} does not train a run for each of its seeds"
            )
    if entry.get("stage", "xe") not in STAGES:
        raise SettingsError(f"{place}.stage: choose from {', '.join(STAGES)}")
    for read in entry.get("reads", ()):
        _known(read, ON_REQUEST, f"{place}.reads", "input")
    row = Row(name, entry.get("title", name), seeds, settings=settings, stage=entry.get("stage"))
    changed = [*settings, *flatten(entry.get("sweep", {}))]
    if runs:
        training = [key for key in ("model", "size", "init", "reads") if key in entry]
        if unused := training + [key for key in changed if not key.startswith("decode.")]:
            raise SettingsError(f"{place}: has `runs`, so it trains nothing; drop {unused[0]}")
        return replace(row, runs=runs, all_seeds=entry.get("all_seeds", False))
    settings = flatten(common.get("settings", {})) | settings
    if "seed" in (*changed, *settings) or "all_seeds" in entry:
        raise SettingsError(f"{place}: a row that trains takes its seeds from `seeds` alone")
    if model and model.endswith((".py", ".toml")):
        model = str(folder / model)
    if base:
        row, model = replace(row, base=base, size=base.size), model or base.model
    elif init:
        row = replace(row, init=str(folder / init) if (folder / init).is_dir() else init)
    size, reads = entry.get("size", common.get("size", row.size)), tuple(entry.get("reads", ()))
    model = model or (None if init else name)
    return replace(row, model=model, size=size, settings=settings, reads=reads)


def _swept(row: Row, entry: Mapping[str, Any]) -> Iterator[Row]:
    """A swept setting of training makes a row for each value; one of decoding makes a choice."""
    sweep = flatten(entry.get("sweep", {}))
    for key, values in sweep.items():
        if not (isinstance(values, list) and values):
            raise SettingsError(f"rows.{row.name}.sweep.{key} must be a list of values")
    decoding = {key: sweep.pop(key) for key in [*sweep] if key.startswith("decode.")}
    for changes in _combinations(sweep):
        said = [f"{key.rpartition('.')[2]}={value}" for key, value in changes.items()]
        yield replace(
            row,
            name="_".join([row.name, *(re.sub(r"[^a-z0-9_.=+-]+", "-", s.lower()) for s in said)]),
            title=", ".join([row.title, *said]),
            settings=row.settings | changes,
            choices=_combinations(decoding),
        )


def _combinations(values: Mapping[str, list[Any]]) -> tuple[dict[str, Any], ...]:
    return tuple(dict(zip(values, one, strict=True)) for one in itertools.product(*values.values()))


def _pairs(claim: str, pairs: Any, rows: Mapping[str, Row]) -> list[tuple[str, str]]:
    place = f"claims.{claim!r}"
    listed = isinstance(pairs, list) and pairs and all(isinstance(pair, list) for pair in pairs)
    if not listed or any(len(pair) != 2 for pair in pairs):
        raise SettingsError(f'{place} must list pairs of rows, as [["with", "without"]]')
    return [(_known(str(a), rows, place), _known(str(b), rows, place)) for a, b in pairs]


def _known(name: str, names: Collection[str], place: str, kind: str = "earlier row") -> str:
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.4)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise SettingsError(f"{place}: no {kind} is called {name!r}{hint}")
    return name


def _check(table: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str) -> None:
    for key, value in table.items():
        kind = kinds[_known(key, kinds, prefix + key, "key")]
        if isinstance(kind, list):
            if type(value) is not list or any(type(item) is not kind[0] for item in value):
                raise SettingsError(f"{prefix}{key} must be a list, each item {_WORDS[kind[0]]}")
        elif type(value) is not kind:
            raise SettingsError(f"{prefix}{key} must be {_WORDS[kind]}")
