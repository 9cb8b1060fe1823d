"""Training on real text: subwords, languages, and what `train` says that it will lose."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from tokenizers import implementations

from captioner.data.features import load_batches
from captioner.evaluation.predictor import Predictor
from captioner.metrics.cider import CiderD
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from captioner.text.tokenizer import tokenize
from captioner.training.job import train
from captioner.training.rewards import CiderReward, Samples
from extract.base.errors import CaptionerError, SettingsError
from extract.store import FeatureStore
from pipelines.captioning.caption import Attention, make_caption
from pipelines.scoring.evaluation import evaluate
from tests.support.commands import error_of
from tests.support.models import END, FROM_SCRATCH
from tests.support.tiny import dataset_of, make_data, tiny_settings, train_tiny, with_captions

SUBWORDS = {"data__codec": "subwords", "data__subwords": 45}


def product(colour, animal):
    return f"{colour.title()} {animal} (Größe XL), 149,99 €."


def chinese(colour, animal):
    colours = {"red": "红", "green": "绿", "blue": "蓝"}
    animals = {"dog": "狗", "cat": "猫", "bird": "鸟", "horse": "马"}
    return f"一只{colours[colour]}色的{animals[animal]}在跑。"


@pytest.fixture(autouse=True)
def all_messages(caplog):
    caplog.set_level(logging.INFO, "captioner")


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    data = with_captions(make_data(folder), product)
    changes = {"xe__epochs": 25, "xe__warmup_steps": 5, "decode__max_words": 30, **SUBWORDS}
    return Run(train_tiny(*data, folder / "run", scst__epochs=1, **changes).run)


def warnings_of(caplog):
    return [r.message for r in caplog.records if r.levelname == "WARNING" and "%" in r.message]


@pytest.mark.parametrize(
    "settings", [{"direction": "forward"}, {"direction": "backward"}, {"ranking": "consensus"}]
)
def test_subwords_write_captions_as_they_were_written(learned, settings):
    found = evaluate([learned.path] * 2, "train", stage="xe", settings=settings)
    exact = sum(found.references[image] == (text,) for image, text in found.captions.items())
    assert exact >= 8  # of 24, and 12 different ones
    assert found.record["words"] == pytest.approx(len(tokenize(product("red", "dog"))), abs=0.5)


def test_of_equal_scores_subwords_keep_the_later_weights(tmp_path):
    data = with_captions(make_data(tmp_path, images=6), product)  # One image always scores 0.
    result = train_tiny(*data, tmp_path / "run", "att2in", **SUBWORDS)
    assert (result.stages["xe"]["scores"]["CIDEr"], result.stages["xe"]["epoch"]) == (0, 2)


def test_the_reward_is_that_of_the_decoded_text(learned):
    corpus = dataset_of(learned).corpus
    references = {k: [[*tokenize(c), END] for c in texts] for k, texts in corpus.texts.items()}
    by_hand = CiderD.from_corpus(references.values())
    texts = ["Red dog (Größe XL), 149,99 €.", "Red dog, (Größe €", "Red dod dot dod", "Green cat."]
    ids = [tuple(learned.codec.encode(text)) for text in texts]
    reward = CiderReward(
        learned.lexicon, corpus.by_key(corpus.references(learned.lexicon)), learned.cider
    )
    expected = [by_hand.score([*tokenize(text), END], references["000.jpg"]) for text in texts]
    assert reward(Samples(["000.jpg"], (), {}, [ids], learned.codec)) == pytest.approx(expected)
    assert expected[0] > expected[1] > expected[2] > expected[3]
    logged = [e for e in learned.log() if (e["stage"], e["kind"]) == ("scst", "train")]
    assert all(entry["reward"] > 2 and entry["words"] < 10 < len(ids[0]) for entry in logged)


def test_attention_is_by_word(learned):
    predictor = Predictor.load(learned.path, stage="xe", device="cpu")
    store = FeatureStore(learned.record.inputs["features"])
    [features] = load_batches(store, [["000.jpg"]], [*predictor.views], predictor.device)
    [[best, *_]] = predictor(features)
    [by_piece] = predictor.attention(features, [best])
    caption = make_caption(learned.codec, [best], attention=Attention("grid", None, by_piece))
    assert caption.words == tuple(product("red", "dog").split())
    by_word = caption.attention.weights
    pieces = len(learned.codec.split("€."))
    assert len(by_word) == 6 < len(by_piece) and pieces > 1
    np.testing.assert_allclose(by_word[-1], by_piece[-pieces:].mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("model", FROM_SCRATCH)
def test_every_model_trains_on_subwords_in_both_stages(tmp_path, model):
    data = with_captions(make_data(tmp_path), product)
    changes = {"xe__epochs": 1, "scst__epochs": 1, **SUBWORDS}
    run = train_tiny(*data, tmp_path / "run", model, **changes).run
    written = "".join(evaluate(run, stage="scst").captions.values())
    assert written and set(written) <= set(data[1].read_text("utf-8"))


def test_a_tokenizer_file_is_kept_in_the_run_which_resumes_exactly(tmp_path):
    data, file = with_captions(make_data(tmp_path), chinese), tmp_path / "tokenizer.json"
    theirs = implementations.ByteLevelBPETokenizer()
    theirs.train_from_iterator(["nothing like it"], show_progress=False)
    theirs.save(str(file))
    (text := tmp_path / "text.txt").write_text("一只红色的狗在睡觉。", "utf-8")
    settings = tiny_settings("att2in", data__codec=file, data__language="zh", xe__schedule="step")
    del settings["data.min_word_count"]

    def weights(name, epochs):
        options = {"model": "att2in", "size": "small", "device": "cpu", "text": text}
        train(*data, tmp_path / name, settings=settings | {"xe.epochs": epochs}, **options)
        return read_tensors(tmp_path / name / "xe.state.safetensors")[0]

    whole, _ = weights("whole", 2), weights("run", 1)
    file.unlink()
    torch.testing.assert_close(weights("run", 2), whole, rtol=0, atol=0)
    assert Run(tmp_path / "run").codec.split("一只狗") == [" 一", "只", "狗"]
    assert "睡" in Run(tmp_path / "run").vocabulary
    with_captions(data, lambda *thing: chinese(*thing).replace("。", "！"))
    with pytest.raises(CaptionerError, match="differ"):
        weights("run", 3)


def test_chinese_is_refused_as_english_and_scored_in_its_language(tmp_path):
    data = with_captions(make_data(tmp_path), chinese)
    options = "--features", data[0], "--captions", data[1], "--out", tmp_path / "run"
    assert "--set data.language=zh" in error_of("train", *options, "--size", "own")
    result = train_tiny(*data, tmp_path / "run", "att2in", data__language="zh", xe__epochs=8)
    found = evaluate(result.run)
    assert found.scores.overall["CIDEr"] == result.stages["xe"]["scores"]["CIDEr"] > 0
    assert (found.record["language"], found.record["variant"]) == ("zh", None)
    assert all(text.startswith("一只") for text in found.captions.values())


@pytest.mark.slow
def test_own_takes_its_length_and_epochs_from_the_captions_and_keeps_them(tmp_path, caplog):
    data = with_captions(make_data(tmp_path), lambda *thing: " ".join(thing * 75))
    with data[1].open("a") as file:
        print(json.dumps({"image": "000.jpg", "caption": "dog " * 400}), file=file)
    settings = {"model.width": 8, "xe.batch_size": 24, "xe.min_steps": 6, "decode.beam": 1}
    for _ in range(2):
        train(*data, tmp_path / "run", model="att2in", size="own", settings=settings, device="cpu")
        run = Run(tmp_path / "run")
        assert (run.settings.decode.max_words, run.settings.xe.epochs) == (150, 6)
    assert "4.0% of the captions are trimmed to 150 subwords" in caplog.text
    assert "keeps the settings" not in caplog.text


def test_train_counts_what_it_loses_and_warns_with_the_cure(tmp_path, caplog):
    data = make_data(tmp_path)  # 36 training captions: 24 of 4 words, and 12 of 7
    train_tiny(*data, tmp_path / "all", "att2in", xe__epochs=1)
    assert "0.0% of the training words are unknown" in caplog.text and not warnings_of(caplog)
    with data[1].open("a") as file:
        for number in range(6):
            print(
                json.dumps({"image": f"x{number}.jpg", "caption": "a", "split": "train"}), file=file
            )
    changes = {"data__min_word_count": 7, "data__max_words": 5, "data__skip_missing": True}
    train_tiny(*data, tmp_path / "some", "att2in", xe__epochs=1, **changes)
    unknown, trimmed, dropped = warnings_of(caplog)
    assert f"{12 / 180:.1%} of the training words" in unknown and "data.min_word_count" in unknown
    assert "33.3% of the captions" in trimmed and f"{24 / 180:.1%}" in trimmed
    assert "data.max_words=0" in trimmed
    assert "20.0% of the training images" in dropped and "`extract`" in dropped


def test_train_stops_where_most_of_the_words_would_be_lost(tmp_path):
    data = with_captions(make_data(tmp_path), lambda *thing: " ".join(thing * 20))
    with pytest.raises(CaptionerError, match=r"55% of .* captions; --set data\.max_words=0"):
        train_tiny(*data, tmp_path / "run", "att2in")
    assert not Run.exists(tmp_path / "run")
    train_tiny(*data, tmp_path / "run", "att2in", data__max_lost=1, xe__epochs=1)
    train_tiny(*data, tmp_path / "run", "att2in")


def test_words_show_brackets_and_currency_and_an_earlier_run_still_resumes(tmp_path, monkeypatch):
    data = with_captions(make_data(tmp_path), product)
    run = Run(train_tiny(*data, tmp_path / "new", "att2in", xe__epochs=1).run)
    assert run.codec.decode(run.codec.encode("Dog (XL), 149,99 €")) == "dog ( xl ) 149,99 €"
    with monkeypatch.context() as patch:
        patch.setattr("captioner.training.setup.request.Request.keeps_currency", False)
        train_tiny(*data, tmp_path / "old", "att2in", xe__epochs=1)
    record = json.loads((path := tmp_path / "old" / "run.json").read_text())
    del record["keeps_currency"]
    path.write_text(json.dumps(record | {"version": 2}))
    old = Run(train_tiny(*data, tmp_path / "old", "att2in").run)
    assert old.codec.encode("€") == old.vocabulary.encode(["$"]) and "$" in old.vocabulary


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__codec": "bpe"}, "choose words, subwords or the path"),
        ({"data__language": "german"}, "unknown language"),
        ({"data__subwords": 50}, "data.subwords=50 would be ignored"),
        ({"data__codec": "t.json"}, "min_word_count=1 would be ignored"),
        (
            {"data__codec": "subwords", "options": {"glove": "g.txt"}},
            "--glove has vectors of words",
        ),
    ],
)
def test_settings_that_cannot_work_are_wrong_calls(tmp_path, changes, message):
    with pytest.raises(SettingsError, match=message):
        train_tiny(tmp_path / "features", tmp_path / "captions.csv", tmp_path / "run", **changes)


def test_a_run_without_its_subwords_says_so(learned, tmp_path):
    run = shutil.copytree(learned.path, tmp_path / "run")
    (run / "subwords.json").write_text("{")
    with pytest.raises(CaptionerError, match=r"subwords\.json: not a tokenizer"):
        Predictor.load(run)
