"""Reading a plan: its inputs, its rows, its tables and its claims."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from captioner.recipes import Recipe, load_recipe
from captioner.runs import RunFolder
from captioner.stages import STAGES
from captioner.text.languages import ENGLISH
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.settings import flatten, read_toml, with_changes

FOR_ALL = ("features", "captions", "val_captions", "test_captions")
ON_REQUEST = ("text", "glove", "relations", "graphs")  # for the rows that name them in `reads`

FIGURES = ("seeds", "gain", "validation_CIDEr", "minutes", "parameters")  # that no metric gives
SLOW_METRICS = {"meteor": "METEOR", "spice": "SPICE"}  # kept for the end, with the test split

_SHIPPED = Path(__file__).parent / "plans"
_NAME = re.compile(r"[a-z0-9][a-z0-9_.=+-]{0,119}")
_CITATION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_:./+-]*")
# Each key's type. One in brackets is a list of that.
_PLAN: dict[str, Any] = {"version": int, "seeds": [int], "baseline": str}
_PLAN |= {key: [str] for key in ("metrics", "columns", "optional")}
_PLAN |= dict.fromkeys(("inputs", "tests", "all", "rows", "tables", "claims"), dict)
_INPUTS = dict.fromkeys((*FOR_ALL, *ON_REQUEST, "labels"), str)
_TEST = dict.fromkeys(("features", "captions", "relations", "labels"), str)
_ALL: dict[str, Any] = {"size": str, "settings": dict}
_ROW = _ALL | dict.fromkeys(("title", "cite", "model", "init", "stage", "run", "prompt"), str)
_ROW |= {"reads": [str], "runs": [str], "seeds": [int], "sweep": dict, "all_seeds": bool}
_ROW |= {"results": dict, "quoted": dict}
_TABLE = {"title": str, "columns": [str], "sides": [str], "splits": [str], "rows": dict}
# The rows that train nothing, and the other keys that each may have.
_UNTRAINED: dict[str, tuple[str, ...]] = {"results": (), "quoted": ()}
_UNTRAINED["run"] = ("model", "prompt", "stage", "settings", "sweep")
_UNTRAINED["runs"] = ("seeds", "all_seeds", "stage", "settings", "sweep")
_SCORED = "row with captions"
_WORDS = {int: "a whole number", str: "text", dict: "a table", bool: "true or false"}


@dataclass(frozen=True)
class Row:
    """One configuration. It trains a run for each seed, or scores what was made elsewhere."""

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
    cite: str = ""
    run: str | None = None  # an existing captioner
    prompt: str | None = None
    results: dict[str, Path] = field(default_factory=dict)  # by split
    quoted: dict[str, dict[str, float]] = field(default_factory=dict)  # by split, as printed

    @property
    def trains(self) -> bool:
        return not (self.runs or self.run or self.results or self.quoted)

    @property
    def trainers(self) -> tuple["Row", ...]:
        """The rows whose runs it scores."""
        return (self,) if self.trains else self.runs

    @property
    def needs(self) -> list["Row"]:
        """The rows that must train before it is scored, and itself."""
        return [*(step for trainer in self.trainers for step in trainer.lineage), self]

    def members(self, seed: int) -> list[tuple["Row", int]]:
        """The runs that it scores for that seed. A row with other seeds gives them in turn."""
        place = self.seeds.index(seed)
        ours = set(self.seeds)
        return [(t, seed if ours <= set(t.seeds) else t.seeds[place]) for t in self.trainers]

    def has(self, split: str) -> bool:
        return split in (self.results or self.quoted or [split])

    @property
    def lineage(self) -> list["Row"]:
        """The rows that it starts from, and then itself."""
        return [*self.base.lineage, self] if self.base else [self]

    @cached_property
    def recipe(self) -> Recipe:
        """With the row's settings. Its model and size default to those of its `init`."""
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


class Table(NamedTuple):
    title: str
    columns: list[str]  # none means the usual ones
    sides: list[str]  # the titles of the rows that stand side by side in a line
    splits: list[str]
    groups: dict[str, list[tuple[str, list[str]]]]  # each line's title, and its row on each side

    @property
    def rows(self) -> list[str]:
        return [n for lines in self.groups.values() for _, names in lines for n in names if n]


class Claim(NamedTuple):
    """That one row has the better score."""

    row: str
    other: str
    score: str = "CIDEr"


@dataclass(frozen=True)
class Plan:
    path: Path
    inputs: dict[str, Path]
    rows: dict[str, Row]
    metrics: tuple[str, ...]
    baseline: str | None
    claims: dict[str, list[Claim]]
    tables: dict[str, Table]
    tests: dict[str, dict[str, Path]]  # the inputs of each further test set
    optional: list[str]  # the rows, metrics and inputs that it can go without

    def setting(self, key: str, default: Any) -> Any:
        """As the first row that names it has it. Rows that train nothing are scored likewise."""
        return next((r.settings[key] for r in self.rows.values() if key in r.settings), default)

    @property
    def language(self) -> str:
        return self.setting("data.language", ENGLISH)

    def metric_options(self, names: Sequence[str], split: str) -> dict[str, dict[str, Path]]:
        """The files that each of those metrics is made with."""
        labels = (self.inputs | self.tests.get(split, {})).get("labels")
        return {name: {"labels": labels} if labels and name == "naming" else {} for name in names}

    def splits_of(self, row: Row) -> list[str]:
        """Those on which a table shows it or a claim needs it."""
        shown = [s for t in self.tables.values() if row.name in t.rows for s in t.splits]
        compared = [name for claims in self.claims.values() for c in claims for name in c[:2]]
        shown += ["test", *self.tests] * (row.name in (self.baseline, *compared))
        return [split for split in dict.fromkeys(shown) if row.has(split)]

    def inputs_of(self, row: Row) -> dict[str, Path]:
        """Those that it trains with."""
        if lacking := [name for name in row.reads if name not in (*self.inputs, *self.optional)]:
            raise SettingsError(f"needs its {lacking[0]}; pass --input {lacking[0]}=PATH")
        return {name: at for name, at in self.inputs.items() if name in (*FOR_ALL, *row.reads)}


def shipped_plans() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_plan(
    plan: PathLike,
    inputs: Mapping[str, PathLike | None] | None = None,
    seeds: int | Sequence[int] | None = None,
) -> Plan:
    """`plan` is a file or one of `shipped_plans()`. `inputs` and `seeds` replace its own."""
    path = _SHIPPED / f"{plan}.toml" if str(plan) in shipped_plans() else Path(plan)
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    table = read_toml(path) | ({} if seeds is None else {"seeds": [*seeds]})
    try:
        return _plan(path, table, {name: Path(at) for name, at in (inputs or {}).items() if at})
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _plan(path: Path, table: dict[str, Any], given: dict[str, Path]) -> Plan:
    _check(table, _PLAN, "")
    if table.get("version", 1) != 1:
        raise SettingsError(f"version {table['version']} is for a later release; upgrade")
    own, common, folder = table.get("inputs", {}), table.get("all", {}), path.absolute().parent
    _check(own | dict.fromkeys(given, ""), _INPUTS, "inputs.")
    _check(common, _ALL, "all.")
    inputs = _paths(own, folder) | {name: at.absolute() for name, at in given.items()}
    if lacking := [name for name in FOR_ALL[:2] if name not in inputs]:
        raise SettingsError(f"needs its {lacking[0]}; pass --{lacking[0]} PATH")
    tests = {}
    for name, entry in _entries(table, "tests", _TEST):
        if "captions" not in entry or name in ("val", "test") or not _NAME.fullmatch(name):
            raise SettingsError(f"tests.{name}: needs `captions`, and a lower-case name of its own")
        tests[name] = {"features": inputs["features"]} | _paths(entry, folder)
    rows: dict[str, Row] = {}
    seeds, splits = tuple(table.get("seeds", [0])), ["val", "test", *tests]
    for name, entry in _entries(table, "rows", _ROW):
        for row in _swept(_row(name, entry, common, seeds, rows, folder), entry):
            for split in (*row.results, *row.quoted):
                known(split, splits, f"rows.{name}", "split")
            if row.name in rows or not _NAME.fullmatch(row.name):
                raise SettingsError(
                    f"rows.{row.name}: a row's name is a folder's too, so it must be unique, "
                    "short, and of lower-case letters, digits and hyphens"
                )
            rows[row.name] = row
    if not rows:
        raise SettingsError("has no rows; add one such as [rows.updown]")
    scored = [name for name, row in rows.items() if not row.quoted]
    claims = {text: _claims(text, its, scored) for text, its in table.get("claims", {}).items()}
    if (baseline := table.get("baseline")) is not None:
        known(baseline, scored, "baseline", _SCORED)
    named, optional = [*table.get("metrics", ["bleu", "rouge"]), "cider"], table.get("optional", [])
    metrics = tuple(dict.fromkeys(str(folder / m) if m.endswith(".py") else m for m in named))
    for name in optional:
        known(name, [*rows, *SLOW_METRICS, *ON_REQUEST], "optional", "row, Java metric or input")
    lines = [(row.title, [name]) for name, row in rows.items()]
    usual = Table("", table.get("columns", []), [""], splits[1:], {"": lines})
    own = {n: _table(n, its, usual, splits) for n, its in _entries(table, "tables", _TABLE)}
    return Plan(path, inputs, rows, metrics, baseline, claims, own or {"": usual}, tests, optional)


def _entries(table: Mapping[str, Any], key: str, kinds: Mapping[str, Any]) -> Iterator[Any]:
    """Each name and table under `key`. Results and quotations are of "test" unless they say."""
    for name, entry in table.get(key, {}).items():
        _check({name: entry}, {name: dict}, f"{key}.")
        for its, given in [(its, entry[its]) for its in ("results", "quoted") if its in entry]:
            is_table = type(given) is dict
            if not (is_table and (its == "results" or dict in map(type, given.values()))):
                entry[its] = {"test": given}
        _check(entry, kinds, f"{key}.{name}.")
        yield name, entry


def _paths(table: Mapping[str, str], folder: Path) -> dict[str, Path]:
    return {name: folder / Path(at).expanduser() for name, at in table.items()}


def _table(name: str, entry: Mapping[str, Any], usual: Table, splits: list[str]) -> Table:
    place, given = f"tables.{name}", entry.get("rows", {})
    table = usual._replace(**{key: its for key, its in entry.items() if key != "rows" and its})
    if not _NAME.fullmatch(name):
        raise SettingsError(f"{place}: its name must be of lower-case letters, digits and hyphens")
    for split in table.splits:
        known(split, splits, f"{place}.splits", "split")
    groups = {"": {title: its for title, its in given.items() if type(its) is not dict}}
    groups |= {group: lines for group, lines in given.items() if type(lines) is dict}
    listed = {
        group: [(title, its if type(its) is list else [its]) for title, its in lines.items()]
        for group, lines in groups.items()
    }
    for title, names in itertools.chain(*(listed if given else usual.groups).values()):
        if len(names) != len(table.sides):
            raise SettingsError(f'{place}.rows: {title!r} needs a row, or "", for each of `sides`')
        for row in names:
            known(str(row), ["", *usual.rows], f"{place}.rows", "row")
    return table._replace(groups=listed) if given else table


def _row(
    name: str,
    entry: Mapping[str, Any],
    common: Mapping[str, Any],
    seeds: tuple[int, ...],
    earlier: Mapping[str, Row],
    folder: Path,
) -> Row:
    place, settings = f"rows.{name}", flatten(entry.get("settings", {}))
    runs = tuple(earlier[known(run, earlier, f"{place}.runs")] for run in entry.get("runs", ()))
    init, model = entry.get("init", ""), entry.get("model")
    parents = [*runs, base] if (base := earlier.get(init)) else runs
    seeds = tuple(entry.get("seeds", parents[0].seeds if parents else seeds))
    if not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise SettingsError(f"{place}: its seeds must be distinct, not negative, and at least one")
    for parent in parents:
        apart = parent in runs[1:] and len(parent.seeds) >= len(seeds)
        if not parent.trains or not (set(seeds) <= set(parent.seeds) or apart):
            raise SettingsError(
                f"{place}: {parent.name} does not train a run for each of its seeds"
            )
    if entry.get("stage", "xe") not in STAGES:
        raise SettingsError(f"{place}.stage: choose from {', '.join(STAGES)}")
    for read in entry.get("reads", ()):
        known(read, ON_REQUEST, f"{place}.reads", "input")
    if not _CITATION.fullmatch(entry.get("cite", "none")):
        raise SettingsError(f"{place}.cite must be one BibTeX key")
    if model and model.endswith((".py", ".toml")):
        model = str(folder / model)
    as_given = {key: entry[key] for key in ("cite", "stage", "prompt", "all_seeds") if key in entry}
    row = Row(name, entry.get("title", name), seeds, settings=settings, runs=runs, **as_given)
    changed = [*settings, *flatten(entry.get("sweep", {}))]
    if kind := next((key for key in _UNTRAINED if entry.get(key)), None):
        unused = [key for key in entry if key not in (kind, "title", "cite", *_UNTRAINED[kind])]
        if unused := unused + [key for key in changed if not key.startswith("decode.")]:
            raise SettingsError(f"{place}: has `{kind}`, so it trains nothing; drop {unused[0]}")
        results, quoted, run = entry.get("results", {}), entry.get("quoted", {}), entry.get("run")
        _check(results, dict.fromkeys(results, str), f"{place}.results.")
        _check(quoted, dict.fromkeys(quoted, dict), f"{place}.quoted.")
        figures = [pair for its in quoted.values() for pair in its.items()]
        if not all(quoted.values()) or any(type(x) not in (int, float) for _, x in figures):
            raise SettingsError(f"{place}.quoted must give numbers, as {{ CIDEr = 113.5 }}")
        if ours := [key for key, _ in figures if key in FIGURES and key != "parameters"]:
            raise SettingsError(f"{place}.quoted takes scores and parameters; drop {ours[0]}")
        run, results = run and _beside(run, folder), _paths(results, folder)
        return replace(row, model=model, run=run, results=results, quoted=quoted)
    if row.prompt:
        raise SettingsError(f'{place}: a `prompt` is for run = "hf:NAME"')
    settings = flatten(common.get("settings", {})) | settings
    if "seed" in (*changed, *settings) or "all_seeds" in entry:
        raise SettingsError(f"{place}: a row that trains takes its seeds from `seeds` alone")
    if base:
        row, model = replace(row, base=base, size=base.size), model or base.model
    elif init:
        row = replace(row, init=_beside(init, folder))
    size, reads = entry.get("size", common.get("size", row.size)), tuple(entry.get("reads", ()))
    model = model or (None if init else name)
    return replace(row, model=model, size=size, settings=settings, reads=reads)


def _beside(run: str, folder: Path) -> str:
    kind = "hf:" * run.startswith("hf:")
    return f"{kind}{path}" if (path := folder / run.removeprefix(kind)).is_dir() else run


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


def _claims(text: str, pairs: Any, rows: Collection[str]) -> list[Claim]:
    place = f"claims.{text!r}"
    listed = isinstance(pairs, list) and pairs and all(isinstance(pair, list) for pair in pairs)
    if not listed or any(len(pair) not in (2, 3) for pair in pairs):
        raise SettingsError(f'{place} must list pairs of rows, as [["with", "without", "CIDEr"]]')
    for pair in pairs:
        for name in pair[:2]:
            known(str(name), rows, place, _SCORED)
    return [Claim(*map(str, pair)) for pair in pairs]


def known(name: str, names: Collection[str], place: str, kind: str = "earlier row") -> str:
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.4)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise SettingsError(f"{place}: no {kind} is called {name!r}{hint}")
    return name


def _check(table: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str) -> None:
    for key, value in table.items():
        kind = kinds[known(key, kinds, prefix + key, "key")]
        if isinstance(kind, list):
            if type(value) is not list or any(type(item) is not kind[0] for item in value):
                raise SettingsError(f"{prefix}{key} must be a list, each item {_WORDS[kind[0]]}")
        elif type(value) is not kind:
            raise SettingsError(f"{prefix}{key} must be {_WORDS[kind]}")
