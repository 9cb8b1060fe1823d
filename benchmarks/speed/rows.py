"""What is compared. A row's first side is ours."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.speed.contestant import Side

_TITLES = {"updown": "Up-Down", "transformer": "Transformer", "bitmulv": "BiTMulV", "lbpf": "LBPF"}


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


def _against_peer(work: str, entry: str, model: str, **options: Any) -> Row:
    options["model"] = model
    peers = [Side("peer", f"peer:{entry}", options)]
    if model == "transformer" and options.get("stage") != "xe":
        # Its second class keeps keys and values. Its own recipes train with the first.
        cached = Side("peer, cached class", f"peer:{entry}", options | {"cached": True})
        peers = [*peers, cached] if entry == "training" else [cached]
    return Row(f"{work}, {_TITLES[model]}", [_ours(f"ours:{entry}", **options), *peers], ("peer",))


def _share_of_peak(model: str) -> Row:
    sides = [
        _ours("ours:training", model=model, stage="xe", precision="float32"),
        Side("count", "ours:counted_training", {"model": model}),
        Side("peak", "ours:matrix_multiply"),
    ]
    return Row(f"Cross-entropy step, {_TITLES[model]}", sides)


def _pixels_to_caption(precision: str) -> Row:
    sides = [_ours("captioning:everyday", precision=precision), Side("BLIP", "captioning:blip")]
    return Row(f"Pixels to caption, {precision}", sides, long=True)


def _one_photograph(title: str, onnx: bool) -> Row:
    released = Side("first release", "commands:one_photograph", {"released": True})
    return Row(title, [_ours("commands:one_photograph", onnx=onnx), released], ("release",))


def _modern(precision: str) -> Row:
    sides = [
        _ours("commands:extract", options=["--preset=modern", f"--set=precision={precision}"]),
        Side("plain loop", "networks:plain_siglip"),
        Side("bare network", "networks:bare_siglip", {"precision": precision}),
    ]
    return Row(f"`extract --preset modern`, {precision}", sides, long=True)


_COMPARED = ("updown", "transformer")
ROWS = {
    "caption": _pixels_to_caption("float32"),
    "caption-int8": _pixels_to_caption("int8"),
    "one": _one_photograph("One photograph", onnx=False),
    "one-onnx": _one_photograph("One photograph, ONNX", onnx=True),
    "modern": _modern("float32"),
    "modern-int8": _modern("int8"),
    **{
        f"xe-{m}": _against_peer("Cross-entropy step", "training", m, stage="xe") for m in _COMPARED
    },
    **{
        f"scst-{m}": _against_peer("Self-critical step", "training", m, stage="scst")
        for m in _COMPARED
    },
    **{f"beam-{m}": _against_peer("Beam 3", "beam_search", m) for m in _COMPARED},
    **{f"xe-{m}": _share_of_peak(m) for m in ("bitmulv", "lbpf")},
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
    "grid": Row(
        "`extract`, ResNet-101 grid",
        [
            _ours("commands:extract"),
            Side("plain loop", "networks:plain_loop"),
            Side("bare network", "networks:bare_network"),
        ],
        long=True,
    ),
    "detector": Row(
        "Visual Genome detector",
        [_ours("networks:detector"), Side("stock detectron2", "networks:stock_detector")],
        ("detectron2_python",),
        long=True,
    ),
}
