"""Training knows nothing of a codec's ids, a model's frozen part, or what a reward measures."""

from pathlib import Path

import pytest
import torch

from captioner import evaluate
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from captioner.text.codec import Codec
from captioner.text.vocabulary import SpecialIds
from tests.support.tiny import make_data, train_tiny

FROZEN = """

class Model(Model):
    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.pretrained = nn.Linear(settings.width, settings.width, False).requires_grad_(False)
        self.pretrained.weight.copy_(torch.eye(settings.width).flip(0))

    def encode(self, features):
        vectors = super().encode(features)
        return vectors.with_rows(self.pretrained(vectors.rows))

    def saved_weights(self):
        return {k: v for k, v in self.state_dict().items() if not k.startswith("pretrained.")}
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(("model", "codec"), [("bitmulv", "words"), ("lbpf", "subwords")])
def test_a_codec_whose_end_is_not_0_trains_and_captions(data, tmp_path, monkeypatch, model, codec):
    monkeypatch.setattr(Codec, "special", SpecialIds(start=7, end=4, unknown=9))
    (text := tmp_path / "text.txt").write_text("a green cat runs on the red grass")
    changes = {"xe__epochs": 14, "xe__warmup_steps": 3, "scst__epochs": 1, "data__codec": codec}
    run = Run(train_tiny(*data, tmp_path / "run", model, options={"text": text}, **changes).run)
    assert run.vocabulary.decode([4]) == ["<end>"] and run.codec.decode([0]) in ("a", "runs")
    for stage in ("xe", "scst"):
        found = evaluate(run.path, stage=stage, settings={"ranking": "consensus"})
        assert found.scores.overall["CIDEr"] > 2
        assert all(text.startswith("a ") and "<" not in text for text in found.captions.values())
    assert min(entry["reward"] for entry in run.log() if "reward" in entry) > 1


def test_a_frozen_part_is_in_no_file_and_yet_in_every_model(data, tmp_path):
    source = Path(__file__).parents[2] / "released" / "manual" / "mine.py.txt"
    (model := tmp_path / "mine.py").write_text(source.read_text() + FROZEN)
    for epochs in (1, 2):  # The second resumes.
        run = train_tiny(*data, tmp_path / "run", model, scst__epochs=epochs).run
    child = train_tiny(*data, tmp_path / "child", model, options={"init": run}, xe__epochs=0).run
    files = [*tmp_path.glob("*/*.safetensors")]
    assert len(files) == 6
    assert not [name for file in files for name in read_tensors(file)[0] if "pretrained" in name]
    loaded = Run(child, model_file=model).load_model("xe")
    assert torch.equal(loaded.pretrained.weight, torch.eye(32).flip(0))
    captions = [evaluate(path, model_file=model).captions for path in (run, child)]
    assert captions[0] == captions[1]


def test_a_reward_gets_texts_references_and_features_and_picks_no_checkpoint(
    data, tmp_path, monkeypatch
):
    batches = []

    def minus_length(samples):
        batches.append(samples)
        return [-len(text) for image in samples.texts() for text in image]

    monkeypatch.setattr("captioner.training.rewards.CiderReward", lambda *_: minus_length)
    run = Run(train_tiny(*data, tmp_path / "run", "att2in", scst__epochs=1).run)
    references = {k: r for s in batches for k, r in zip(s.keys, s.references, strict=True)}
    assert len(references) == 24 and references["000.jpg"] == ("a red dog runs",)
    assert all(len(s.features["grid"].padded()) == len(s.ids) == len(s.keys) for s in batches)
    log = [entry for entry in run.log() if entry["stage"] == "scst"]
    assert all(entry["reward"] < 0 for entry in log if entry["kind"] == "train")
    best = max(entry["CIDEr"] for entry in log if entry["kind"] == "val")
    assert run.stages()["scst"]["scores"]["CIDEr"] == best
