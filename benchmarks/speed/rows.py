"""What is compared. A row's first side is ours."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.speed.contestant import Side

_TITLES = {"updown": "Up-Down", "transformer": "Transformer", "bitmulv": "BiTMulV", "lbpf": "LBPF"}
_COMPARED = ("updown", "transformer")
LIMIT = "the limit"


@dataclass(frozen=True)
class Row:
    title: str
    sides: list[Side]
    needs: tuple[str, ...] = ()  # fields of `Setup`
    long: bool = False  # a round takes minutes

    def against(self, checkout: Path) -> "Row":
        """Our side, beside the same in another checkout of captioner."""
        ours = self.sides[0]
        sides = [ours, replace(ours, name="other checkout", checkout=checkout)]
        return replace(self, sides=sides, needs=tuple({"scoring"} & {*self.needs}))


def _ours(entry: str, **options: Any) -> Side:
    return Side("captioner", entry, options)


def _of_a_model(work: str, entry: str, model: str, **options: Any) -> Row:
    """Beside its limit, and the peer if that has the model."""
    options["model"] = model
    peers = [Side("peer", f"peer:{entry}", options)] if model in _COMPARED else []
    if model == "transformer" and options.get("stage") != "xe":
        # Its second class keeps keys and values. Its own recipes train with the first.
        cached = Side("peer, cached class", f"peer:{entry}", options | {"cached": True})
        peers = [*peers, cached] if entry == "training" else [cached]
    limit = Side(LIMIT, "limit:limit", {"entry": f"ours:{entry}", **options})
    title = f"{work}, {_TITLES[model]}, {options.get('precision', 'float32')}"
    return Row(title, [_ours(f"ours:{entry}", **options), *peers, limit], ("peer",) * bool(peers))


def _step(stage: str, model: str, precision: str = "float32") -> Row:
    work = "Cross-entropy step" if stage == "xe" else "Self-critical step"
    return _of_a_model(work, "training", model, stage=stage, precision=precision)


def _pixels_to_caption(precision: str) -> Row:
    options = {"precision": precision}
    sides = [_ours("captioning:everyday", **options), Side("BLIP", "captioning:blip", options)]
    return Row(f"Pixels to caption, {precision}", sides, long=True)


def _one_photograph(title: str, onnx: bool) -> Row:
    floor = Side("importing torch", "commands:importing_torch")
    return Row(title, [_ours("commands:one_photograph", onnx=onnx), floor])


ROWS = {
    **{f"xe-{m}": _step("xe", m) for m in _TITLES},
    **{f"scst-{m}": _step("scst", m) for m in _COMPARED},
    **{f"xe-{m}-bfloat16": _step("xe", m, "bfloat16") for m in _COMPARED},
    "scst-updown-bfloat16": _step("scst", "updown", "bfloat16"),
    **{f"beam-{m}": _of_a_model("Beam 3", "beam_search", m) for m in _COMPARED},
    "caption": _pixels_to_caption("float32"),
    "caption-bfloat16": _pixels_to_caption("bfloat16"),
    "one": _one_photograph("One photograph, no flags", onnx=False),
    "one-onnx": _one_photograph("One photograph, ONNX, float32", onnx=True),
    "score": Row(
        "`score`",
        [_ours("commands:score"), Side("pycocoevalcap", "commands:score", {"official": True})],
        ("scoring",),
    ),
    "reward": Row("CIDEr-D reward", [_ours("ours:reward"), Side("peer", "peer:reward")], ("peer",)),
    "reading": Row(
        "Reading batches",
        [
            _ours("ours:reading"),
            Side("peer", "peer:reading", {"compressed": True}),
            Side("peer, uncompressed", "peer:reading", {"compressed": False}),
        ],
        ("peer",),
    ),
    "modern": Row(
        "`extract --preset modern`, float32",
        [
            _ours("commands:extract", options=["--preset=modern", "--set=precision=float32"]),
            Side("plain loop", "networks:plain_siglip"),
            Side("bare network", "networks:bare_siglip", {"precision": "float32"}),
        ],
        long=True,
    ),
    "grid": Row(
        "`extract`, ResNet-101 grid, float32",
        [
            _ours("commands:extract"),
            Side("plain loop", "networks:plain_loop"),
            Side("bare network", "networks:bare_network"),
        ],
        long=True,
    ),
    "detector": Row(
        "Visual Genome detector, float32",
        [_ours("networks:detector"), Side("stock detectron2", "networks:stock_detector")],
        ("detectron2_python",),
        long=True,
    ),
}
