"""The mix of rewards, and the score that picks a checkpoint."""

import pytest
import torch

from captioner import evaluate, score_captions
from captioner.data.features import load_batches
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from captioner.training.objectives.anchored import Anchored
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import BatchLoss, count_terms, predict
from captioner.training.rewards import RewardMix, Samples
from extract.base.errors import CaptionerError, SettingsError
from tests.support.tiny import dataset_of, make_data, train_tiny

OWN = """
from pathlib import Path
Path(__file__).with_suffix(".ran").touch()

def reward(samples):
    return [text.count("red") for image in samples.texts() for text in image]

def metric(captions, images):
    return [len(caption) / len(image.captions[0]) for caption, image in zip(captions, images)]
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return train_tiny(*data, tmp_path_factory.mktemp("run"), "att2in", xe__epochs=1).run


@pytest.fixture
def own(tmp_path):
    (path := tmp_path / "Own.py").write_text(OWN)
    return path


def rewards(trained, mix, sentences, key="001.jpg"):
    """That image is "a red cat runs", and "a red cat runs on the grass"."""
    run = Run(trained)
    corpus = dataset_of(run).corpus
    object.__setattr__(run.settings.scst, "reward", tuple(mix.split(",")))
    ids = [[tuple(run.codec.encode(text)) for text in sentences]]
    samples = Samples([key], [corpus.texts[key]], {}, ids, run.codec)
    return RewardMix(run, torch.device("cpu")).against(corpus)(samples)


def test_each_part_has_its_value_and_the_mix_is_their_weighted_sum(trained, own):
    sentences = ["a red cat runs", "a red dog runs on a red horse", "a cat runs on the grass"]
    cider, bleu = (rewards(trained, name, sentences) for name in ("cider", "bleu"))
    assert rewards(trained, "invented", sentences) == [0, -2, 0]
    assert rewards(trained, str(own), sentences) == [1, 2, 0]
    references = ["a red cat runs end", "a red cat runs on the grass end"]
    for text, found in zip(sentences, bleu, strict=True):
        official = score_captions({0: f"{text} end"}, {0: references}, ["bleu"])
        assert found == pytest.approx(official.overall["Bleu_4"])
    parts = zip(cider, bleu, [0, -2, 0], [1, 2, 0], strict=True)
    assert rewards(trained, f"cider,bleu=2,invented=0.5,{own}=-3", sentences) == pytest.approx(
        [c + 2 * b + 0.5 * i - 3 * o for c, b, i, o in parts]
    )


def test_a_mix_trains_with_text_and_another_picks_the_weights(data, tmp_path, own):
    (text := tmp_path / "text.txt").write_text("a green cat runs on the red grass")
    mixes = {"scst__reward": f"cider,invented=0.5,{own}", "best_by": f"CIDEr=-1,CHAIRs=-2,{own}"}
    options = {"options": {"text": text}, "scst__epochs": 1, "xe__epochs": 3}
    run = Run(train_tiny(*data, tmp_path / "run", "att2in", **options, **mixes).run)
    validations = [entry for entry in run.log() if entry["kind"] == "val"]
    for entry in validations:
        mixed = entry["Own.py"] - entry["CIDEr"] - 2 * entry["CHAIRs"]
        assert entry["best_by"] == pytest.approx(mixed)
    for stage, kept in run.stages().items():
        scores = [entry["best_by"] for entry in validations if entry["stage"] == stage]
        assert kept["scores"]["best_by"] == max(scores)
    assert run.choose_stage() == max(validations, key=lambda entry: entry["best_by"])["stage"]

    own.write_text(OWN + "# so that it would be executed anew")
    own.with_suffix(".ran").unlink()
    evaluate(run.path)
    with pytest.raises(SettingsError, match="executes nothing unasked"):
        train_tiny(*data, run.path, "att2in", **options)
    train_tiny(*data, tmp_path / "child", "att2in", options={"init": run.path}, xe__epochs=0)
    assert not own.with_suffix(".ran").exists()
    with pytest.raises(CaptionerError, match=r"file of scst\.reward differs; a file of best_by"):
        train_tiny(*data, run.path, "att2in", **options, **mixes)
    own.write_text(OWN)
    train_tiny(*data, run.path, "att2in", **options, **mixes)


def test_a_reward_that_fails_at_once_can_be_mended_and_the_run_goes_on(data, tmp_path, own):
    settings = {"scst__reward": str(own), "scst__epochs": 1, "xe__epochs": 1}
    own.write_text("def reward(samples):\n    return 1 / 0")
    with pytest.raises(CaptionerError, match="ZeroDivisionError"):
        train_tiny(*data, tmp_path / "run", "att2in", **settings)
    own.write_text(OWN)
    for _ in range(2):
        run = Run(train_tiny(*data, tmp_path / "run", "att2in", **settings).run)
    assert [*run.stages()] == ["xe", "scst"]


def test_drift_costs_its_weight_times_the_mean_divergence_from_the_start(trained):
    run = Run(trained)
    dataset, start, model = dataset_of(run), run.load_model("xe"), run.new_model().eval()
    keys, corpus = dataset.keys[:4], dataset.corpus
    [features] = load_batches(dataset.store, [keys], model.stored_views, torch.device("cpu"))
    plain = CrossEntropy(run.settings.xe, corpus.by_key(corpus.targets(run.codec)))
    with torch.no_grad():
        batches = [o.prepare(model, keys, features, 0) for o in (plain, Anchored(plain, start, 3))]
        without, held = (BatchLoss(model)(b, count_terms(model, [b])) for b in batches)
        then, now = (predict(m, batches[0])["forward"].logits.softmax(1) for m in (start, model))
    divergence = (then * (then / now).log()).sum(1).mean().item()
    assert (held - without).item() == pytest.approx(3 * divergence, rel=1e-4)


@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_a_stage_held_to_its_start_drifts_less_and_resumes_exactly(data, trained, tmp_path, stage):
    def last_model(name, penalty, *epochs):
        for count in epochs:
            changes = {"epochs": count, "drift_penalty": penalty, "learning_rate": 2e-3}
            changes |= {"schedule": "step", "warmup_steps": 0}
            changes = {"xe__epochs": 0, "scst__baseline": "others"} | {
                f"{stage}__{key}": value for key, value in changes.items()
            }
            train_tiny(*data, tmp_path / name, "att2in", options={"init": trained}, **changes)
        run = Run(tmp_path / name)
        state, model = read_tensors(run.state_path(stage))[0], run.new_model().eval()
        model.load_state_dict({key: state[f"model/{key}"] for key in model.state_dict()})
        return model

    run = Run(trained)
    dataset = dataset_of(run)
    models = last_model("free", 0, 4), last_model("held", 50, 4), last_model("resumed", 50, 2, 4)
    [features] = load_batches(dataset.store, [dataset.keys], ["grid"], torch.device("cpu"))
    objective = CrossEntropy(
        run.settings.xe, dataset.corpus.by_key(dataset.corpus.targets(run.codec))
    )
    with torch.no_grad():
        batch = objective.prepare(start := run.load_model("xe"), dataset.keys, features, 0)
        then, free, held, resumed = (
            predict(model, batch)["forward"].logits.softmax(1) for model in (start, *models)
        )
    assert torch.equal(held, resumed) and 0 < (held - then).norm() < (free - then).norm() / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scst__reward": "cidre"}, "no reward is called 'cidre'; choose from cider"),
        ({"scst__reward": "cider=much"}, "weight of cider in scst.reward is 'much'"),
        ({"scst__reward": "cider,cider=2"}, "name each part once"),
        ({"scst__reward": "cider=0"}, "other than 0"),
        ({"scst__reward": "absent.py"}, "absent.py: no such file"),
        ({"scst__reward": "invented", "data__language": "de"}, "English only"),
        ({"scst__reward": "agreement"}, "needs a model that reads a view from SigLIP"),
        ({"xe__drift_penalty": 1}, "to random weights; pass --init"),
        ({"best_by": "chair"}, "no score is called 'chair'; choose from CIDEr"),
    ],
)
def test_a_wrong_mix_is_refused_before_anything_trains(data, tmp_path, changes, message):
    with pytest.raises(CaptionerError, match=message):
        train_tiny(*data, tmp_path / "run", "att2in", scst__epochs=1, **changes)
    assert not [*tmp_path.glob("run/*.safetensors")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "must define a function called `reward`"),
        ("def reward(samples):\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def reward(samples):\n    yield 1 / 0", "line 2: ZeroDivisionError"),
        ("def reward(samples): return [1]", "must give 2 finite numbers.* gave 1"),
        ("def reward(samples): return [[1, 2]]", "must give 2 finite numbers"),
        ("def reward(samples): return [1, float('nan')]", "1 are finite"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(trained, own, source, message):
    own.write_text(source)
    with pytest.raises(CaptionerError, match=rf"Own\.py.*{message}"):
        rewards(trained, str(own), ["a cat", "a dog"])
