"""Whole commands, start-up included."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.speed.contestant import ROOT, Done, Setup, Work

_CAPTIONER = [sys.executable, str(ROOT / "cli.py")]
_RANDOM_GRID = ("--views", "grid", "--set", "grid.weights=random")
# An installed program does not compile its source at every start.
_WITH_BYTECODE = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
_METRICS = ("Bleu_4", "ROUGE_L", "CIDEr")
_PYCOCOEVALCAP = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

results, references = (json.load(open(path)) for path in sys.argv[1:])
found = {row["image_id"]: [row] for row in results}
wanted = {image: [] for image in found}
for row in references["annotations"]:
    wanted.get(row["image_id"], []).append(row)
pair = PTBTokenizer().tokenize(wanted), PTBTokenizer().tokenize(found)
bleu, rouge, cider = (metric().compute_score(*pair)[0] for metric in (Bleu, Rouge, Cider))
print(json.dumps({"Bleu_4": bleu[3], "ROUGE_L": rouge, "CIDEr": cider, "images": len(found)}))
"""


def score(setup: Setup, official: bool = False) -> Work:
    results, references = (f"{setup.scoring}/{name}.json" for name in ("results", "references"))
    command = [*_CAPTIONER, "score", results, "--captions", references, "--json"]
    if official:
        command = [sys.executable, "-c", _PYCOCOEVALCAP, results, references]

    def work(_: int) -> Done:
        output, megabytes = _run(command, watch_seconds=0.1)
        scores = json.loads(output[output.rindex("\n{") if official else 0 :])
        return Done(scores["images"], [scores[name] for name in _METRICS], megabytes=megabytes)

    return work


def extract(setup: Setup, options: Sequence[str] = _RANDOM_GRID) -> Work:
    from benchmarks.speed.photographs import photographs
    from extract.store import FeatureStore

    folder, store = photographs(setup)[0].parent, Path(setup.scratch) / "grid"
    command = [*_CAPTIONER, "extract", str(folder), "--out", str(store), *options]

    def work(number: int) -> Done:
        if number == 0:  # nothing to warm up: every run starts cold
            return Done(0)
        _, megabytes = _run([*command, "--device", setup.device], watch_seconds=5)
        images = len(FeatureStore(store))
        shutil.rmtree(store)
        return Done(images, megabytes=megabytes)

    return work


def one_photograph(setup: Setup, onnx: bool = False) -> Work:
    """With the default model."""
    from benchmarks.speed.photographs import photographs

    command = [*_CAPTIONER, "caption", str(photographs(setup)[0])]
    if onnx:
        bundle = f"{setup.scratch}/bundle"
        _run([*_CAPTIONER, "bundle", "--format", "onnx", "--out", bundle], watch_seconds=60)
        command += ["--run", bundle]
    return lambda _: Done(1, megabytes=_run(command, watch_seconds=0.5)[1])


def importing_torch(setup: Setup) -> Work:
    """And nothing else, as quickly as Python can."""
    command = [sys.executable, "-c", "import gc, os; gc.disable(); import torch; os._exit(0)"]
    return lambda _: Done(1, megabytes=_run(command, watch_seconds=0.5)[1])


def _run(command: list[str], watch_seconds: float) -> tuple[str, float]:
    """Its output, and the most memory seen in all its processes, shared pages counted once."""
    totals, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(watch_seconds):
            with suppress(psutil.Error):
                family = psutil.Process().children(recursive=True)
                totals.append(sum(process.memory_full_info().pss for process in family))

    threading.Thread(target=watch, daemon=True).start()
    finished = subprocess.run(command, capture_output=True, text=True, env=_WITH_BYTECODE)
    ended.set()
    if finished.returncode:
        sys.exit(finished.stderr)
    return finished.stdout, max(totals) / 1e6
