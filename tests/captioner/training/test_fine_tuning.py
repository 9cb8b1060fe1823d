"""What `--init` takes from another run, and what it adds."""

import logging
import shutil
from pathlib import Path

import pytest
import torch

from captioner.runs import Run
from captioner.training.job import train
from extract.base.errors import CaptionerError, SettingsError
from tests.support.tiny import make_data, make_run, with_captions

EMBEDDING, SCORES = "decoders.0.embedding.0.table.weight", "decoders.0.logit1"
STILL = {"xe.epochs": 1, "xe.learning_rate": 1e-12, "decode.max_words": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Run(make_run(tmp_path_factory.mktemp("base"), "updown"))


@pytest.fixture
def data(tmp_path, caplog):
    caplog.set_level(logging.INFO, "captioner")
    return with_captions(make_data(tmp_path), lambda colour, animal: f"Dog sleeps, {colour}!")


def tuned(base, data, settings=None, out="run", **options):
    """A run whose weights are still those that it started with."""
    settings, out = STILL | (settings or {}), data[0].parent / out
    return Run(train(*data, out, init=base.path, settings=settings, device="cpu", **options).run)


def weights(run):
    return run.load_model("xe").state_dict()


def assert_rows_taken(run, base, tokens):
    """`tokens` gives each of the new run's the one that it starts from."""
    new, old = weights(run), weights(base)
    ours, theirs = run.vocabulary.encode(tokens), base.vocabulary.encode(tokens.values())
    for name in old:
        by_token = name.startswith((EMBEDDING, SCORES))
        pair = (
            (new[name][[0, *ours]], old[name][[0, *theirs]]) if by_token else (new[name], old[name])
        )
        torch.testing.assert_close(*pair)


def test_the_vocabulary_grows_by_the_new_words(base, data, caplog):
    run = tuned(base, data)
    assert run.vocabulary.words == (*base.vocabulary.words, "sleeps")
    assert_rows_taken(run, base, {word: word for word in base.vocabulary.words})
    assert "took every layer; it knows 12 of the 13 tokens" in caplog.text
    assert "0.0% of the training words are unknown" in caplog.text


@pytest.mark.parametrize("asked", [{"size": "own"}, {"settings": {"data.codec": "subwords"}}])
def test_a_swapped_codec_keeps_the_other_weights_and_the_known_words(base, data, asked):
    run = tuned(base, data, **asked)
    assert (run.settings.data.codec, run.settings.data.max_words) == ("subwords", 0)
    assert run.codec.split("Dog sleeps, red!") == [" Dog", " sleeps", ",", " red", "!"]
    assert_rows_taken(run, base, {" Dog": "dog", " red": "red"})

    with_captions(data, lambda colour, animal: f"Über {colour}?")
    grown = tuned(run, data, out="grown")
    assert grown.vocabulary.words == (*run.vocabulary.words, " Über", "?")
    back = tuned(grown, data, {"data.codec": "words"}, out="back")
    assert_rows_taken(back, grown, {"über": " Über", "red": " red"})


def test_a_variant_starts_from_the_layers_that_it_shares(base, data, caplog):
    run = tuned(base, data, model="lbpf")
    assert (run.settings.model.look_back, run.settings.model.width) == (True, 32)
    assert_rows_taken(run, base, {"dog": "dog"})
    assert "took standardisers, decoders.0.embedding, " in caplog.text
    assert "new: decoders.0.logit2, decoders.0.look_back\n" in caplog.text
    tuned(run, data, out="fewer", model="lb")
    assert "left behind: decoders.0.logit2\n" in caplog.text


def test_more_layers_may_be_added_but_no_weight_may_change_its_meaning(tmp_path, data, caplog):
    base = Run(make_run(tmp_path / "base", xe__epochs=1))
    tuned(base, data, {"model.decoder_layers": 2})
    assert "new: decoders.0.layers.1, decoders.1.layers.1\n" in caplog.text
    for key, value in {"heads": 2, "orthogonal_start": False, "standardise": False}.items():
        with pytest.raises(CaptionerError, match=rf"model\.{key} is \w+, not {value}"):
            tuned(base, data, {f"model.{key}": value}, out="other")


def test_an_outside_models_vocabulary_grows_without_its_help(tmp_path, data):
    model = tmp_path / "mine.py"
    shutil.copy(Path(__file__).parents[2] / "released" / "manual" / "mine.py.txt", model)
    base = Run(make_run(tmp_path / "base", model, xe__epochs=1), model_file=model)
    train(*data, tmp_path / "run", model=model, init=base.path, settings=STILL, device="cpu")
    new, old = weights(Run(tmp_path / "run", model_file=model)), weights(base)
    assert sum(new[name].shape != old[name].shape for name in old) == 3
    torch.testing.assert_close({name: new[name][: len(old[name])] for name in old}, old)


@pytest.mark.parametrize(
    "settings",
    [
        {"xe.epochs": 0, "data.min_word_count": 3},
        {"xe.epochs": 0, "data.codec": "subwords"},
        {"xe.word_prior": False, "data.min_word_count": 99},
    ],
)
def test_a_setting_that_would_be_ignored_is_an_error(base, data, settings):
    with pytest.raises(SettingsError, match="would be ignored"):
        tuned(base, data, settings)


def test_without_cross_entropy_the_vocabulary_stays_and_a_warning_says_so(base, data, caplog):
    assert tuned(base, data, {"xe.epochs": 0}).vocabulary.words == base.vocabulary.words
    assert "33.3% of the training words are unknown" in caplog.text
    assert "with xe.epochs above 0" in caplog.text
