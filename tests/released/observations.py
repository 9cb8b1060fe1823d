"""What the pins measure, through the manual's Python API and the command line alone.

Each function works in a copy of a release's `fixtures`, which is the current folder, and returns
plain data. `write_release.py` calls them on the release, and the tests call them on today's code.
"""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open

import captioner
from cli import main

HERE = Path(__file__).parent
ARRAYS = ("features", "pooled", "boxes", "scores", "class_ids")


def enter_copy(release, folder, change_directory):
    """Work in a new copy of a release's fixtures, with the manual's programs beside them."""
    change_directory(shutil.copytree(HERE / release / "fixtures", folder))
    copy_programs()


def copy_programs():
    for path in (HERE / "manual").iterdir():
        shutil.copy(path, path.name.removesuffix(".txt"))


def close_to(expected, tolerance):
    """Equal to the JSON value, bar the rounding of its floats."""
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close_to(value, tolerance) for value in expected]
    if isinstance(expected, float):
        return pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    return expected


def printed(command):
    """The JSON values that a command prints."""
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    values, left = [], result.stdout.strip()
    while left:
        value, end = json.JSONDecoder().raw_decode(left)
        values.append(value)
        left = left[end:].strip()
    return values


def result_of(command):
    [result] = printed(f"{command} --json")
    return result


def summary(array):
    """Its shape, and a mean weighted by position."""
    mean = np.average(array.astype(float).ravel(), weights=1 + np.arange(array.size))
    return [*array.shape, float(mean)]


def stores(store):
    found = {}
    for key, record in captioner.FeatureStore(store).items():
        for name, view in record.views.items():
            arrays = {a: summary(x) for a in ARRAYS if (x := getattr(view, a)) is not None}
            found[f"{key} {name}"] = {"size": [view.width, view.height], **arrays}
    return {"records": found, "damage": len(captioner.verify_store(store).damage)}


def extractions(store, images, views, settings):
    """Add a new image to those that the store was made from."""
    shutil.copy("new.png", images)
    options = {"views": views, "settings": settings, "workers": 0, "device": "cpu"}
    result = captioner.extract_features(images, store, **options)
    return {"extracted": result.extracted, "unchanged": result.unchanged, **stores(store)}


def captions(arguments):
    return [*map(_caption, printed(f"caption {arguments} --device cpu --format jsonl"))]


def _caption(line):
    found = {key: line[key] for key in ("image", "caption", "direction", "logprob", "confidence")}
    return found | {
        "candidates": [[c["caption"], c["logprob"]] for c in line.get("candidates", [])]
    }


def attention(run, settings):
    model = captioner.Captioner.load(run, device="cpu", settings=settings)
    caption = model.caption("new.png", attention=True)
    return {
        "text": caption.text,
        "score": caption.score,
        "words": [*caption.words],
        "probabilities": [*caption.probabilities],
        "view": caption.attention.view,
        "shape": [*caption.attention.shape],
        "boxes": summary(caption.attention.boxes),
        "weights": caption.attention.weights.tolist(),
    }


def evaluations(run, **options):
    result = captioner.evaluate(run, "test", device="cpu", **options)
    return {"captions": dict(result.captions), "scores": dict(result.scores.overall)}


def seen_images(run, captions):
    """How many of a test split's images the run has met."""
    result = captioner.evaluate(run, "test", captions=captions, allow_seen=True, device="cpu")
    return result.record["seen"]


def scores(arguments):
    found = result_of(f"score {arguments}")
    return {key: found[key] for key in ("Bleu_4", "ROUGE_L", "CIDEr")}


def training(out, features="features", captions="captions.jsonl", **options):
    """Start or resume a run. For each stage, the figures of the steps that this call made."""
    figures = {}

    def note(event):
        for name in {"loss", "reward", "CIDEr"} & {*event.values}:
            figures.setdefault(f"{event.stage} {event.kind} {name}", []).append(event.values[name])

    captioner.train(features, captions, out, device="cpu", callbacks=[note], **options)
    return dict(sorted(figures.items()))


def curves(**options):
    return {"figures": training("run", **options), "weights": weight_shapes("run")}


def resumptions(run, **options):
    return {"figures": training(run, **options), **evaluations(run)}


def weight_shapes(run):
    with safe_open(Path(run, "xe.safetensors"), "numpy") as weights:
        return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118


def journals(paths, out, **options):
    """Repeat a job, and then repeat it with one more image."""
    found = []
    for _ in range(2):
        job = captioner.caption_images(paths, out, device="cpu", **options)
        written = [[image.name, *image.captions] for image in captioner.read_captions(out).images]
        sidecars = [[path.name, path.read_text()] for path in sorted(Path(paths).glob("*.txt"))]
        counts = {"captioned": job.captioned, "unchanged": job.unchanged}
        found.append({**counts, "written": written, "sidecars": sidecars})
        shutil.copy("new.png", paths)
    return found


def studies(plan, out, test):
    def weights():
        return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in Path(out).rglob("*.safetensors")}

    before = weights()
    result = captioner.run_study(plan, out, test=test, jobs=1, device="cpu")
    return {"trained": weights() != before, "failures": len(result.failures), "rows": result.rows}


def json_keys(command, writes=()):
    """The keys of what a command prints, and of the files that it `writes`."""
    values = {"printed": printed(command)} | {n: json.loads(Path(n).read_text()) for n in writes}
    return {name: dict.fromkeys(sorted(_key_paths(value)), 1) for name, value in values.items()}


def _key_paths(value, prefix=""):
    """Every key of a JSON value, as `outer.inner` or `list[].key`."""
    if isinstance(value, list):
        return {path for item in value for path in _key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
    return {*paths, *(inner for path, item in paths.items() for inner in _key_paths(item, path))}


def routes(run):
    """The server's routes, with their parameters, statuses and fields."""
    pytest.importorskip("fastapi")
    from pipelines.server import Limits, create_app

    app = create_app(captioner.Captioner.load(run, device="cpu"), Limits(queue=8))
    api = app.openapi()

    def fields(schema, prefix):
        if reference := schema.get("$ref"):
            schema = api["components"]["schemas"][reference.rpartition("/")[2]]
        for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
            yield from fields(inner, prefix)
        for name, inner in schema.get("properties", {}).items():
            yield from [f"{prefix}.{name}", *fields(inner, f"{prefix}.{name}")]

    found = {f"{method} {route.path}" for route in app.routes for method in route.methods}
    for path, methods in api["paths"].items():
        for operation in methods.values():
            found |= {f"{path}?{given['name']}" for given in operation.get("parameters", [])}
            for status, reply in operation["responses"].items():
                schema = reply.get("content", {}).get("application/json", {}).get("schema", {})
                found |= {f"{path} {status}", *fields(schema, f"{path} {status}")}
    return dict.fromkeys(sorted(found), 1)
