"""A few seconds of training and decoding on a device, against the same on the CPU."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from captioner.data.features import Features, stack_features, to_device
from captioner.decoding.generation import generate
from captioner.devices import autocast_dtype
from captioner.metrics.cider import CiderD
from captioner.models import CaptionModel, Sizes
from captioner.recipes import TrainSettings, load_recipe
from captioner.text.codec import Lexicon, WordCodec
from captioner.text.vocabulary import TokenIds
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import Objective
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.process_group import ProcessGroup
from captioner.training.rewards import CiderReward
from captioner.training.updater import Updater
from extract.base.settings import flatten, with_changes
from extract.store import ViewInfo
from pipelines.diagnosis.machine import Finding

_CPU = torch.device("cpu")
_CAPTIONS: dict[str, list[TokenIds]] = {"a": [(2, 3, 4)], "b": [(2, 5, 6, 7)], "c": [(8, 3)]}
_LEXICON = Lexicon(WordCodec().with_tokens("abcdefg"))
_WIDTH, _STEPS, _COMPARED_STEPS, _RATE = 32, 30, 3, 1e-2
_TOLERANCE = {True: 0.05, False: 0.002}  # of a loss, by whether the precision is reduced
_ADVICE = "update the driver and torch, and try again; until it passes, use --device cpu"


def try_device(device: torch.device) -> Iterator[Finding]:
    """An attending and a recurrent model, which between them use every kind of kernel."""
    for name in ("bitmulv", "lbpf"):
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                finding = Finding("trial", "ok", f"{name} on {device}: {_trial(name, device)}")
        except Exception as error:  # Whatever a driver throws is the finding.
            cause = str(error).partition("\n")[0] or type(error).__name__
            advice = "reinstall torch" if device == _CPU else _ADVICE
            finding = Finding("trial", "error", f"{name} on {device}: {cause}", advice)
        yield finding


def _trial(name: str, device: torch.device) -> str:
    model, settings = _model(name)
    random = np.random.default_rng(0)
    rows = {"regions": (3, 5, 4), "grid": (4, 4, 4)}
    arrays = {v: [random.normal(size=(n, _WIDTH)).astype("f4") for n in rows[v]] for v in rows}
    on_cpu = stack_features(arrays)
    on_device = to_device(on_cpu, device)

    def train(updater: Updater, objective: Objective, features: Features, rate: float) -> float:
        return updater.step(objective, [([*_CAPTIONS], features)], 0, rate).loss.item()

    def decode(features: Features) -> list[TokenIds]:
        return [best.ids for best, *_ in generate([model.eval()], features, settings.decode)]

    objective = CrossEntropy(settings.xe, _CAPTIONS)
    updater = Updater(copy.deepcopy(model), settings.xe, "float32", ProcessGroup(_CPU))
    expected = [train(updater, objective, on_cpu, _RATE) for _ in range(_COMPARED_STEPS)]
    updater = Updater(model.to(device), settings.xe, "auto", ProcessGroup(device))
    losses = [train(updater, objective, on_device, _RATE) for _ in range(_STEPS)]
    dtype = autocast_dtype(device, "auto")
    # float16's loss scaler may pass over the first updates, so only its first loss compares.
    pairs = list(zip(losses, expected, strict=False))[: 1 if dtype == torch.float16 else None]
    error = np.max([abs(found / wanted - 1) for found, wanted in pairs])
    if not error <= _TOLERANCE[dtype is not None]:
        raise ArithmeticError(f"its losses differ from the CPU's by {error:.1%}")
    captions = decode(on_device)
    if captions != [ids for (ids,) in _CAPTIONS.values()]:
        raise ArithmeticError("it did not learn three captions by heart")
    references = {key: [(*ids, model.special.end)] for key, (ids,) in _CAPTIONS.items()}
    reward = CiderReward(_LEXICON, references, CiderD.from_corpus(references.values()))
    rewarded = SelfCritical(settings.scst, settings.decode, reward, _LEXICON, {})
    updater = Updater(model, settings.scst, "auto", ProcessGroup(device))
    if not np.isfinite(train(updater, rewarded, on_device, 0.0)):
        raise ArithmeticError("its self-critical loss is not finite")
    model.to(_CPU)
    if captions != decode(on_cpu):
        raise ArithmeticError("its captions differ from the CPU's")
    precision = str(dtype or torch.float32).removeprefix("torch.")
    agreement = f"losses within {error:.2%} of the CPU's, and the same captions"
    return f"learns in {precision}" + ("" if device == _CPU else f"; {agreement}")


def _model(name: str) -> tuple[CaptionModel, TrainSettings]:
    """Without dropout, since two devices would draw differently."""
    recipe = load_recipe(name, "small")
    known = flatten(recipe.settings)
    changes = {key: 0.0 for key in known if key.startswith("model.") and key.endswith("dropout")}
    sized = {"model.width": _WIDTH, "model.standardise": False, "decode.max_words": 6}
    settings = with_changes(recipe.settings, {**changes, **sized})
    views = dict.fromkeys(("grid", "regions"), ViewInfo(_WIDTH, "float32", {}))
    sizes = Sizes(len(_LEXICON.vocabulary), views)
    return replace(recipe, settings=settings).new_model(sizes), settings
