"""Every model, stage and search, on the stand-ins and on any real device."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from captioner.data.features import load_batches
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import decode, generate
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.models.layers.embedding import WordScores
from captioner.recipes import load_recipe
from captioner.recipes.settings import CrossEntropySettings, SelfCriticalSettings, StageSettings
from captioner.runs import Run
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.process_group import ProcessGroup
from captioner.training.updater import Updater
from extract.store import FeatureStore
from pipelines.scoring.evaluation import evaluate
from tests.support.models import CPU, END, FROM_SCRATCH, build, random_features
from tests.support.objectives import self_critical_on
from tests.support.tiny import make_data, train_tiny

CAPTIONS = {"a": [(2, 3, 4), (3, 4)], "b": [(5, 6, 7, 8)], "c": [(9, 2), (10,), (2, 5)]}
REFERENCES = {key: [(*words, END) for words in image] for key, image in CAPTIONS.items()}
CIDER = CiderD.from_corpus(REFERENCES.values())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def steady(name):
    """With no dropout, since a card draws other numbers than the CPU."""
    settings = vars(load_recipe(name, "small").settings.model)
    changes = {key: 0.0 for key in settings if key.endswith("dropout")}
    return build(name, sharpen=2, **changes, **{key: 1 for key in settings if "_layers" in key})


def cross_entropy(**settings):
    return CrossEntropy(CrossEntropySettings(**settings), CAPTIONS)


def self_critical(baseline):
    settings = SelfCriticalSettings(baseline=baseline, samples=2)
    return self_critical_on("abcdefghi", REFERENCES, settings, 3)


def losses(model, device, objectives, precision="float32"):
    settings = StageSettings(clip_norm=1, clip_value=1)
    updater = Updater(model.to(device), settings, precision, ProcessGroup(device))
    pieces = [([*CAPTIONS], random_features(device=device))]
    return torch.stack([updater.step(objective, pieces, 5, 1e-3).loss for objective in objectives])


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_both_stages_give_the_losses_of_the_cpu(name, device):
    objectives = [cross_entropy(label_smoothing=0.1), self_critical("beam"), cross_entropy()]
    found, expected = (losses(steady(name), where, objectives) for where in (device, CPU))
    assert_close(found.cpu(), expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_both_stages_draw_and_learn_in_mixed_precision(name, cuda):
    objectives = [cross_entropy(sampling_increase=0.25), self_critical("greedy")]
    model = build(name).to(cuda)
    before = [parameter.detach().clone() for parameter in model.decoders.parameters()]
    assert losses(model, cuda, objectives, "auto").isfinite().all()
    for old, new in zip(before, model.decoders.parameters(), strict=True):
        assert new.isfinite().all() and (old.ndim < 2 or not torch.equal(old, new))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_a_cross_entropy_step_never_waits_and_its_loss_is_in_float32(name, precision, standin):
    model = build(name).to(standin.device)
    losses(model, standin.device, [cross_entropy()], precision)  # A first step probes kernels.
    standin.clear()
    losses(model, standin.device, [cross_entropy()], precision)
    assert standin.dtypes["_log_softmax"] == {torch.float32}
    assert standin.dtypes["addmm"] == {getattr(torch, precision)}
    assert not standin.waits


def test_a_self_critical_step_waits_only_for_its_search(standin):
    model = build("bitmulv").to(standin.device)
    standin.clear()
    losses(model, standin.device, [self_critical("others")], "auto")
    assert standin.dtypes["_log_softmax"] == {torch.float32}
    assert {place.rpartition("/")[0] for place in standin.waits} == {"captioner/decoding"}


SEARCHES = {
    "beam": {"block_trigrams": True, "length_penalty": 0.7},
    "greedy": {"method": "greedy"},
    "sample": {"method": "sample", "samples": 2, "top_k": 1, "top_p": 0.9, "temperature": 0.8},
    **{ranking: {"ranking": ranking} for ranking in ("per-token", "joint", "consensus")},
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("names", [["bitmulv"], ["lbpf", "aoanet"]], ids="+".join)
def test_every_search_finds_the_captions_of_the_cpu(names, search, device):
    def captions(where):
        models, features = [steady(n).to(where) for n in names], random_features(device=where)
        settings = DecodeSettings(max_words=4, **SEARCHES[search])
        run = SimpleNamespace(cider=CIDER, lexicon=SimpleNamespace(as_words=list))
        return [h for image in decode(encode(models, features), settings, run) for h in image]

    found, expected = captions(device), captions(CPU)
    assert found == [replace(h, logprob=pytest.approx(h.logprob, abs=1e-3)) for h in expected]


def test_batches_copied_ahead_arrive_whole(data, device):
    store = FeatureStore(data[0])
    batches = [list(store)[start::4] for start in range(4)] * 5
    on_cpu, there = (load_batches(store, batches, ["regions"], where) for where in (CPU, device))
    for expected, found in zip(on_cpu, there, strict=True):
        assert found["regions"].rows.device == device
        assert_close(found["regions"].padded().cpu(), expected["regions"].padded())


def test_a_run_resumes_and_evaluates_on_the_device_and_on_a_cpu(data, device, tmp_path):
    run, options = tmp_path / "run", {"device": device.type}
    changes = {"xe__batch_size": 12, "scst__batch_size": 24, "decode__max_words": 4}
    changes |= {"runtime__precision": "auto", "xe__accumulation": 2}
    train_tiny(*data, run, options=options, xe__epochs=1, **changes)
    train_tiny(*data, run, options=options, xe__epochs=2, scst__epochs=1, **changes)
    validations = [(e["stage"], e["step"]) for e in Run(run).log() if e["kind"] == "val"]
    assert validations == [("xe", 2), ("xe", 4), ("scst", 1)]
    assert evaluate(run, device=device.type).captions == evaluate(run, device="cpu").captions


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("model", ["bitmulv", "lbpf"])
def test_a_card_learns_the_captions(model, precision, data, tmp_path):
    changes = {"xe__epochs": 40, "scst__epochs": 1, "runtime__precision": precision}
    train_tiny(*data, tmp_path / "run", model, options={"device": "cuda"}, **changes)
    assert evaluate(tmp_path / "run", "val", device="cpu").scores.overall["Bleu_1"] > 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["beam", "greedy", "sample"])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_a_card_is_not_waited_for_at_every_word(name, method):
    model, features = build(name), random_features(device=torch.device("cuda"))
    for layer in model.modules():
        if isinstance(layer, WordScores):
            layer.bias.data[END] = -50  # never, until it is forced
    model.cuda()

    def waits(words):
        settings = DecodeSettings(method=method, max_words=words, direction="forward")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate([model], features, settings)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # In full, since torch's notice that this mode is a prototype also says "synchronizing".
        return sum("called a synchronizing CUDA operation" in str(w.message) for w in caught)

    waits(8)  # A first call also sets up libraries.
    short, long = waits(8), waits(48)
    assert short > 0 and long - short <= 40 / 4
