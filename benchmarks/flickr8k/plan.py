"""The runs to train, the rows to score, and the claims that they test."""

from dataclasses import dataclass, field
from typing import Any

from captioner.recipes import Stage


@dataclass(frozen=True)
class Training:
    model: str
    changes: dict[str, Any] = field(default_factory=dict)  # to its `small` recipe
    init: str = ""  # the run that it goes on from


@dataclass(frozen=True)
class Row:
    title: str
    runs: tuple[str, ...]
    decode: dict[str, Any] = field(default_factory=dict)
    choices: tuple[dict[str, Any], ...] = ({},)  # further settings, of which validation picks one
    stage: Stage = "xe"


def _self_critical(model: str, init: str) -> Training:
    return Training(model, {"xe.epochs": 0, "scst.epochs": 1}, init)


_VIEWS = {"grid": "grid", "regions": "regions", "both": "both views"}
_WAYS = {1: "one direction", 2: "two directions"}
_SEEDS = (1, 2)  # besides 0
_LOOKAHEADS = tuple({"lookahead": value} for value in (0.0, 0.1, 0.3, 0.5, 1.0))
_RANKINGS = ({"ranking": "joint"}, {"ranking": "consensus"})

STARTER_FROM = "both-2-scst"

TRAININGS = {
    **{
        f"{views}-{ways}": Training("bitmulv", {"model.views": views, "model.directions": ways})
        for views in _VIEWS
        for ways in _WAYS
    },
    **{f"both-2-seed{seed}": Training("bitmulv", {"seed": seed}) for seed in _SEEDS},
    **{model: Training(model) for model in ("updown", "lb", "pf", "lbpf", "aoanet")},
    **{f"updown-seed{seed}": Training("updown", {"seed": seed}) for seed in _SEEDS},
    "both-2-scst": _self_critical("bitmulv", "both-2"),
    "lbpf-scst": _self_critical("lbpf", "lbpf"),
}

SEED_GROUPS = {name: (name, *(f"{name}-seed{s}" for s in _SEEDS)) for name in ("both-2", "updown")}

ROWS = {
    **{
        f"{views}-{ways}": Row(f"BiTMulV: {_VIEWS[views]}, {_WAYS[ways]}", (f"{views}-{ways}",))
        for views in _VIEWS
        for ways in _WAYS
    },
    **{f"both-2-seed{s}": Row(f"&emsp;seed {s}", (f"both-2-seed{s}",)) for s in _SEEDS},
    "updown": Row("Up-Down", ("updown",)),
    **{f"updown-seed{s}": Row(f"&emsp;seed {s}", (f"updown-seed{s}",)) for s in _SEEDS},
    "lb": Row("LB", ("lb",)),
    "pf": Row("PF", ("pf",), choices=_LOOKAHEADS),
    "lbpf": Row("LBPF", ("lbpf",), choices=_LOOKAHEADS),
    "aoanet": Row("AoANet", ("aoanet",)),
    "lbpf-scst": Row("LBPF, self-critical", ("lbpf-scst",), choices=_LOOKAHEADS, stage="scst"),
    "both-2-scst": Row("BiTMulV, self-critical", ("both-2-scst",), stage="scst"),
    "total": Row("BiTMulV, the paper's ranking", ("both-2",), {"ranking": "total"}),
    "consensus": Row("BiTMulV, consensus", ("both-2",), {"ranking": "consensus"}),
    "ensemble": Row("BiTMulV, ensemble of the three seeds", SEED_GROUPS["both-2"]),
    "best": Row("BiTMulV, self-critical, beam 5", ("both-2-scst",), {"beam": 5}, _RANKINGS, "scst"),
    "starter": Row("Starter model", ("starter",), stage="scst"),
}

# Each pair is (with, without).
CLAIMS = {
    "Two views help": [(f"both-{n}", f"{one}-{n}") for one in ("grid", "regions") for n in _WAYS],
    "Two directions help": [(f"{views}-2", f"{views}-1") for views in _VIEWS],
    "Look Back helps": [("lb", "updown"), ("lbpf", "pf")],
    "Predict Forward helps": [("pf", "updown"), ("lbpf", "lb")],
    "Self-critical training helps": [("both-2-scst", "both-2"), ("lbpf-scst", "lbpf")],
}
