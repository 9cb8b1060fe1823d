"""Learning from sentences without images."""

import json
import logging
from collections import Counter
from itertools import chain, product

import numpy as np
import pytest
import torch

from captioner.data.caption_files import CaptionedImage
from captioner.data.features import load_batches
from captioner.data.packing import Sentences
from captioner.data.unpaired import read_unpaired
from captioner.recipes.settings import DataSettings, StageSettings
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from captioner.text.vocabulary import Vocabulary
from captioner.training import imagined
from captioner.training.corpus import Corpus
from captioner.training.imagined import Draw, ImaginedFeatures
from captioner.training.schedules import Epochs
from captioner.training.updater import Updater
from extract.base.errors import CaptionerError
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from tests.support.tiny import ANIMALS, COLOURS, make_data, train_tiny

THINGS = list(product(COLOURS, ANIMALS))


@pytest.fixture
def data(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"the {colour} {animal} sleeps\n" for colour, animal in THINGS) * 20)
    return *make_data(tmp_path), text


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("one\ntwo\n", [("one",), ("two",)]),
        ("\n\none, and\t a half\r\ntwo\r\n\r\n", [("one, and a half",), ("two",)]),
        ("one\ntwo\n \n\nthree\n", [("one", "two"), ("three",)]),
        ("one\n" * 21 + "\ntwo", [("one",)] * 21 + [("two",)]),
        ("a.jpg#0\tone\na.jpg#1\ttwo\nb.jpg#0\tthree\n", [("one", "two"), ("three",)]),
    ],
)
def test_lines_are_sentences_and_blank_lines_group_them(tmp_path, text, groups):
    (tmp_path / "text.txt").write_bytes(text.encode())
    assert read_unpaired(tmp_path / "text.txt", []) == groups


def test_held_out_captions_never_become_text(tmp_path, caplog):
    rows = [("x", "A dog runs!", "train"), ("x", "two CATS", "train"), ("x", "new", "train")]
    rows += [("y", "a dog runs", "train"), ("y", "more", "train"), ("y", "words", "train")]
    rows += [("w", "other", "train"), ("z", "of its own test split", "test")]
    lines = [json.dumps({"image": f"{n}.jpg", "caption": c, "split": s}) for n, c, s in rows]
    (path := tmp_path / "text.jsonl").write_text("\n".join(lines))
    held_out = [CaptionedImage("a.jpg", 1, "test", ("a dog runs .", "Two cats."))]
    with caplog.at_level(logging.INFO):
        assert read_unpaired(path, held_out) == [("other",)]
    assert "2 group(s) repeat" in caplog.text and "1 image(s) are not in its train" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "is empty"), ("a red dog runs", "no sentences but"), ("fine\n" + "x" * 10**5, "line 2")],
)
def test_text_that_is_of_no_use_is_an_error(data, tmp_path, text, cause):
    data[2].write_text(text)
    with pytest.raises(CaptionerError, match=rf"text\.txt.*{cause}"):
        train_tiny(*data[:2], tmp_path / "run", options={"text": data[2]})


def test_text_that_no_stage_would_use_is_an_error(data, tmp_path):
    with pytest.raises(CaptionerError, match="--text would not be used"):
        train_tiny(*data[:2], tmp_path / "run", options={"text": data[2]}, xe__text_ratio=0)


def test_a_held_out_prediction_is_that_of_a_fit_without_the_donor():
    chance = np.random.default_rng(0)
    bags, target = (chance.normal(size=(12, width)).astype(np.float32) for width in (5, 3))
    found = imagined._ridge(bags, {"view": target})["view"].held_out
    for donor in range(12):
        x, y = np.delete(bags, donor, 0), np.delete(target - target.mean(0), donor, 0)
        weights = np.linalg.solve(x.T @ x + imagined.RIDGE_PENALTY * np.eye(5), x.T @ y)
        np.testing.assert_allclose(found[donor], bags[donor] @ weights, atol=1e-4)


def test_an_imagined_image_shows_a_pair_of_things_that_no_photograph_does(tmp_path):
    chance, sentences = np.random.default_rng(0), {"text": [(2, 5)]}
    records = []
    for number, (first, second) in enumerate([*product((2, 3, 4), (5, 6, 7))][1:] * 20):
        shown = np.eye(8)[[first, second]].sum(0)
        rows = shown + chance.random((4, 8)) / 10
        records.append(ViewRecord(f"{number}", rows, np.full((4, 4), number), pooled=-shown))
        sentences[f"{number}"] = [(first, second)]
    with StoreWriter(tmp_path) as writer:
        for view in ("one", "two"):
            writer.ensure_view(view, ViewInfo(8, "float16", {}, kind="regions", pooled=8))
            writer.add_shard(view, records)
    store, keys = FeatureStore(tmp_path), [record.key for record in records]
    source = ImaginedFeatures(store, ["one", "two"], sentences, keys, ["text"], neighbours=30)

    donors = set()
    for epoch in range(10):
        one, two = (source.read_view(Draw("text", (epoch,)), view) for view in ("one", "two"))
        assert one == two == source.read_view(Draw("text", (epoch,)), "one")
        assert one.features.dtype == np.float16
        np.testing.assert_allclose(one.features.mean(0), np.eye(8)[[2, 5]].sum(0), atol=0.2)
        np.testing.assert_allclose(one.pooled, -np.eye(8)[[2, 5]].sum(0), atol=0.2)
        donors.add(f"{one.boxes[0, 0]:.0f}")
    assert len(donors) > 5 and all({2, 5} & set(sentences[key][0]) for key in donors)
    assert source.read_view(Draw("7", (0,)), "one") == store.read_view("7", "one")


def test_epochs_walk_through_all_the_text():
    captions = {f"{number}.jpg": ["a dog"] for number in range(24)}
    corpus = Corpus(captions, [["a cat"]] * 240, DataSettings())

    def keys(text_ratio, epoch):
        return [*chain(*Epochs(corpus, StageSettings(text_ratio=text_ratio)).batches([0], epoch))]

    epochs = [keys(2.5, epoch) for epoch in range(4)]
    assert [*map(len, epochs)] == [24 + 60] * 4
    seen = Counter(chain(*epochs))
    assert seen == dict.fromkeys(captions, 4) | dict.fromkeys(corpus.text_keys, 1)
    assert len(set(keys(1000, 3))) == len(keys(1000, 3)) == 24 + 240


@pytest.mark.parametrize("model", ["bitmulv", "lbpf"])
def test_a_model_learns_to_say_of_images_what_only_the_text_said(data, tmp_path, model):
    features, captions, text = data
    changes = {"xe__text_ratio": 10, "xe__epochs": 3, "xe__batch_size": 12}
    train_tiny(features, captions, tmp_path / "run", model, options={"text": text}, **changes)
    run = Run(tmp_path / "run")
    assert run.cider.images == 24  # rewards are weighted by the images' captions alone
    model = run.load_model("xe")
    assert "sleeps" in run.vocabulary
    keys = [f"{number:03d}.jpg" for number in range(24, 36)]  # held out, one of each thing
    [batch] = load_batches(FeatureStore(features), [keys], model.stored_views, torch.device("cpu"))
    said = [[tuple(run.vocabulary.encode(["the", *thing, "sleeps"])) for thing in THINGS]] * 12
    sentences, decoder = Sentences.of(said, Vocabulary.special), model.directions["forward"]
    with torch.no_grad():
        logits = decoder(decoder.prepare(model(batch)), sentences).logits
    losses = torch.nn.functional.cross_entropy(logits, sentences.targets, reduction="none")
    assert sentences.sum_by_sentence(losses).view(12, 12).argmin(1).tolist() == [*range(12)]


def test_a_run_with_text_resumes_exactly_and_only_with_that_text(data, tmp_path, monkeypatch):
    features, captions, text = data

    def train(name, text=text):
        changes = {"xe__text_ratio": 1, "scst__text_ratio": 0.5, "scst__epochs": 1}
        options = {"text": text}
        train_tiny(features, captions, tmp_path / name, options=options, **changes, **saving)
        return read_tensors(tmp_path / name / "scst.state.safetensors")[0]

    def failing(self, *arguments, **options):
        if next(steps) % 4 == 3:
            raise KeyboardInterrupt
        return step(self, *arguments, **options)

    saving, step, steps = {"runtime__save_seconds": 0}, Updater.step, iter(range(100))
    expected = train("whole")
    monkeypatch.setattr(Updater, "step", failing)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            train("stopped")
    torch.testing.assert_close(train("stopped"), expected, rtol=0, atol=0)
    with pytest.raises(CaptionerError, match="--text was given"):
        train("stopped", None)
    text.write_text("another sentence")
    with pytest.raises(CaptionerError, match="sentences of --text, differ"):
        train("stopped")
