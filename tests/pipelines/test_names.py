"""Names: lists, spelling, and models that write things which no caption of theirs held."""

import json
import re
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from captioner import Captioner, CaptionerError, SettingsError, extract_features, write_bundle
from captioner.data.features import load_batches
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import decode
from captioner.decoding.ranking import Hypothesis, confidence
from captioner.decoding.steering import Steering
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.likelihood import held_out_likelihood
from captioner.evaluation.predictor import Predictor
from captioner.names import lists
from captioner.names.best import BestNames
from captioner.names.lists import bundled_names, read_names
from captioner.recipes import model_names
from captioner.runs import RunFolder
from captioner.text.codec import Name, WordCodec
from captioner.text.subwords import SubwordCodec
from extract.networks.text_tower import TextTower
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from tests.extract.test_backbones import saved
from tests.pipelines.test_bundles import assert_same_captions
from tests.support.commands import error_of, run_command
from tests.support.pretrained import save_pretrained
from tests.support.tiny import make_data, make_images, side_files, train_tiny

SEEN = ["dog", "cat", "horse", "cow", "apple", "chair", "lamp", "boat", "kite", "owl", "bus", "cup"]
UNSEEN = ["ocelot", "sea lion"]
NAMES = [Name(text, f"{text}s", "an" if text[0] in "aeiou" else "a") for text in SEEN + UNSEEN]
NAMES += [Name(breed, f"{breed}s", "a", "dog") for breed in ("beagle", "pug", "collie")]
WIDTH, CPU = 64, torch.device("cpu")


def meaning(prompt):
    """What a text tower might make of it: the same vector for the same last word."""
    seed = zlib.crc32(prompt.rstrip(".").split()[-1].encode())
    vector = np.random.default_rng(seed).normal(size=WIDTH)
    return vector / np.linalg.norm(vector)


@pytest.fixture(scope="module", autouse=True)
def a_short_list(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("captioner.training.setup.tokens.bundled_names", lambda: NAMES)
        yield


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Pictures of one thing or two. Only those of `SEEN` have captions."""
    folder, chance = tmp_path_factory.mktemp("names"), np.random.default_rng(0)
    shown = {f"{n}.jpg": (meaning(SEEN[n % 12]), n // 12 % 2) for n in range(96)}
    shown |= {f"{t} {two}": (meaning(t), two) for t in [*UNSEEN, "pug", "gizmo"] for two in (0, 1)}
    vectors = np.stack([meaning(breed) for breed in ("beagle", "pug", "collie")])
    shown["some dog"] = np.linalg.lstsq(vectors, np.ones(3))[0], 0  # as near to one as to another
    records, rows = [], []
    for n, (key, (pooled, two)) in enumerate(shown.items()):
        cells = chance.normal(0, 0.1, (4, 8)) + 2 * np.eye(8)[two]
        records.append(ViewRecord(key, cells, pooled=pooled, width=64, height=48))
        if key.endswith(".jpg"):
            text = f"two {SEEN[n % 12]}s on grass" if two else f"a {SEEN[n % 12]} on a table"
            rows.append({"image": key, "caption": text, "split": "train" if n < 72 else "val"})
    with StoreWriter(folder / "features") as writer:
        identity = {"backbone": "siglip", "weights": "invented"}
        info = ViewInfo(8, "float32", identity, kind="grid", shape=(2, 2), pooled=WIDTH)
        writer.ensure_view("siglip", info)
        writer.add_shard("siglip", records)
    (folder / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "features", folder / "captions.jsonl"


@pytest.fixture(scope="module")
def named(world):
    """Trains on the world, and captions it, with `meaning` as the text tower."""
    tower = mock.patch.object(lists, "_encode", lambda texts, _: np.float16([*map(meaning, texts)]))

    @tower
    def train(name, model="bitmulv", **changes):
        changes = {"model__views": "siglip", "model__names": "siglip"} | changes
        return train_tiny(*world, world[0].parent / name, model, **changes).run

    @tower
    def captions(runs, *keys, **options):
        predictor = Predictor.load(runs, **{"device": "cpu"} | options)
        found = predictor.caption_stored(FeatureStore(world[0]), keys, 8)
        return [predictor.text(best) for best, *_ in found]

    return SimpleNamespace(train=train, captions=captions)


@pytest.fixture(scope="module")
def run(named):
    return named.train("run", xe__epochs=12, xe__warmup_steps=5, scst__epochs=1)


def test_a_card_learns_with_names_and_writes_those_of_the_cpu(named, run, cuda, tmp_path):
    keys = "ocelot 0", "sea lion 1"
    assert named.captions(run, *keys, device="cuda") == named.captions(run, *keys)
    changes = {"xe__epochs": 1, "scst__epochs": 1, "xe__batch_size": 36, "scst__batch_size": 72}
    changes |= {"decode__max_words": 3, "runtime__precision": "auto"}
    assert all(named.captions(named.train(tmp_path, options={"device": "cuda"}, **changes), *keys))


@pytest.mark.parametrize("stage", ["xe", "scst"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_model_writes_things_that_no_caption_held(named, run, stage, direction):
    options = {"stage": stage, "settings": {"direction": direction}}
    assert named.captions(run, "ocelot 0", "ocelot 1", "sea lion 1", **options) == [
        "an ocelot on a table",
        "two ocelots on grass",
        "two sea lions on grass",
    ]


def test_a_language_model_writes_them_too(named, tmp_path):
    language = {"model__language_model": str(save_pretrained("language", tmp_path))}
    run = named.train("prefix", "prefix", xe__epochs=10, xe__warmup_steps=5, **language)
    ocelot, lion = named.captions(run, "ocelot 0", "sea lion 1")
    assert "ocelot" in ocelot and "sea lion" in lion


def test_an_unsure_name_gives_way_to_its_broader_one(named, run):
    assert named.captions(run, "pug 0", "some dog") == ["a pug on a table", "a dog on a table"]


def test_a_users_names_join_the_list_or_replace_it(named, run, tmp_path):
    (path := tmp_path / "mine.txt").write_text("Acme X-1 = a gizmo\nDog\n")
    keys = "gizmo 0", "pug 0", "ocelot 0"
    expected = ["an Acme X-1 on a table", "a Dog on a table", "an ocelot on a table"]
    assert named.captions(run, *keys, names=path) == expected
    only = named.captions(run, *keys, names=path, only_names=True)
    assert only[0] == expected[0]
    assert "ocelot" not in only[2]


def test_an_ensemble_needs_one_list(named, run):
    other = named.train("other", "updown", xe__epochs=12, xe__warmup_steps=5, scst__epochs=0)
    assert named.captions([run, other], "ocelot 0") == ["an ocelot on a table"]
    plain = named.train("plain", model__names="", xe__epochs=1, scst__epochs=0)
    with pytest.raises(CaptionerError, match="its names differ"):
        named.captions([run, plain], "ocelot 0")
    with pytest.raises(SettingsError, match="was trained without"):
        named.captions(plain, "ocelot 0", names="mine.txt")


def test_subwords_and_text_without_images_take_names_too(named, world, tmp_path):
    (text := tmp_path / "text.txt").write_text("a cow on grass\ntwo owls on a table\n")
    changes = {"data__codec": "subwords", "xe__epochs": 12, "xe__warmup_steps": 5}
    run = named.train("pieces", options={"text": text}, xe__text_ratio=0.1, **changes)
    assert named.captions(run, "sea lion 0") == ["a sea lion on a table"]


@pytest.mark.parametrize("model", sorted({*model_names()} - {"gcn-lstm", "rfnet", "prefix"}))
def test_every_model_steps_as_it_reads_with_names(named, world, model):
    changes = {"xe__epochs": 1, "scst__epochs": 0, "options": side_files(world[1], model)}
    predictor = Predictor.load(named.train(model, model, **changes), settings={"lookahead": 0})
    keys = ["ocelot 0", "pug 1", "3.jpg"]
    [features] = load_batches(FeatureStore(world[0]), [keys], ["siglip"], CPU)
    ensembles, first = encode(predictor.models, features), len(predictor.runs[0].vocabulary)
    for found in zip(*predictor(features), strict=False):
        for image, h in enumerate(found):
            read = ensembles[h.direction].log_probs([[other.ids] for other in found])
            assert read[image].item() == pytest.approx(h.logprob, abs=1e-3)
    # Names take only what words give up, and one that has been written has no chance.
    forward = ensembles["forward"]
    [(decoder, context)] = forward.members
    sentences = forward.packed([[(first + 2 * names.places[0],)] for names in forward.names])
    chances = decoder(context, sentences).logits.detach()
    inner = decoder.inner(context[0], forward.packed([[(2,)]] * 3)).logits.detach()
    np.testing.assert_allclose(chances[::2].logsumexp(1), inner[::2].logsumexp(1), atol=1e-4)
    chances = chances.softmax(1)
    assert chances[1::2, first : first + 2].max() < 1e-20 < chances[::2, first].min()


def test_a_name_is_found_once_as_whole_words_even_if_they_are_unknown():
    names = [Name("lion", "lions", "a"), Name("sea lion", "sea lions", "a")]
    codec = WordCodec().with_tokens(["a", "and", "lion"]).with_names(names)
    best, text = BestNames([0, 1], [0.6, 0.4], 5), "sea lions and a lion and a lion"
    assert best.find_in(text.split(), codec) == (8, 3, 2, 5, 3, 2, 4)
    assert codec.decode(best.by_place(best.find_in(text.split(), codec))) == text
    pieces = SubwordCodec.learn(["lion ess"], 20, 1)
    pieces = pieces.with_tokens(pieces.split("lioness")).with_names(names)
    assert max(BestNames([0], [1], 99).find_in(pieces.split("lioness"), pieces)) < 99


@pytest.mark.parametrize(
    ("line", "before", "plural", "expected"),
    [
        ("hourglass", "a", 0, "an hourglass"),
        ("ukulele", "an", 0, "a ukulele"),
        ("wrench", "two", 1, "two wrenches"),
        ("snow goose", "a", 1, "snow geese"),
        ("scissors", "a", 0, "a pair of scissors"),
        ("sushi", "a", 0, "sushi"),
        ("tulips", "a", 0, "tulips"),
        ("the Eiffel Tower", "a", 0, "the Eiffel Tower"),
        ("the Eiffel Tower", "the", 0, "the Eiffel Tower"),
        ("A hat", "a", 0, "a hat"),
        ("iPhone 15", "two", 1, "two iPhone 15"),
        ("Crème Brûlée = custard", "a", 0, "a Crème Brûlée"),
    ],
)
def test_a_name_keeps_its_spelling_and_gets_its_article(tmp_path, line, before, plural, expected):
    (path := tmp_path / "names.txt").write_text(line, "utf-8")
    codec = WordCodec().with_tokens([before]).with_names(read_names(path))
    assert codec.decode([2, 3 + plural]) == expected
    assert [word.text for word in codec.words([2, 3 + plural])] == expected.split()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_list_reads_as_people_save_it(tmp_path, encoding):
    text = "# ours\r\n\r\n  Café  Noir \r\ncafé noir\r\nmug\t\r\n"
    (path := tmp_path / "names.txt").write_bytes(text.encode(encoding))
    assert [name.text for name in read_names(path)] == ["Café Noir", "mug"]


@pytest.mark.parametrize("line", ["- {}", "1. {}", '"{}"'])
def test_bullets_and_quotes_are_no_part_of_a_name(tmp_path, line):
    typed = "Cafe\u0301 Noir", "salt, pepper, and oil"
    (path := tmp_path / "names.txt").write_text("\n".join(map(line.format, typed)), "utf-8")
    assert [name.text for name in read_names(path)] == ["Café Noir", typed[1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no names"),
        ("mug\ncup\t3", "line 2 has a tab"),
        ("= red", "line 1 has no name"),
        ("mug, cup, jug\n", "line 1 has several names"),
        ('["mug", "cup"]', "line 1 has several names"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(tmp_path, text, cause):
    (path := tmp_path / "names.txt").write_text(text)
    with pytest.raises(CaptionerError, match=cause):
        read_names(path)


def test_the_bundled_list_has_things_and_kinds_of_picture_but_no_people():
    names = bundled_names()
    texts, broad = {name.text for name in names}, {n.text for n in names if not n.broader}
    assert len(texts) > 3000
    assert {"document", "chart", "screenshot", "drawing", "logo", "panda"} <= texts
    assert not {"man", "woman", "child", "nun", "patient", "animal", "food", "grazing"} & texts
    assert {name.broader for name in names} <= {"", *broad}


@pytest.fixture(scope="module")
def from_pictures(tmp_path_factory):
    """A run on a tiny SigLIP with both of its towers, and some pictures."""
    folder = tmp_path_factory.mktemp("towers")
    saved("siglip", siglip := folder / "siglip")
    words = ["<pad>", "<unk>", "gizmo", *(name.text.split()[-1] for name in NAMES)]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(siglip / "tokenizer.json"))
    (siglip / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    photos, settings = make_images(folder / "images"), {"siglip.backbone": str(siglip)}
    options = {"views": "siglip", "settings": settings | {"siglip.side": 2}, "workers": 0}
    extract_features(folder / "images", folder / "features", device="cpu", **options)
    rows = [
        {"image": p.name, "caption": f"a {SEEN[n]} runs", "split": "train" if n < 8 else "val"}
        for n, p in enumerate(photos)
    ]
    (folder / "captions.json").write_text(json.dumps(rows))
    changes = {"model__views": "siglip", "model__names": "siglip", "xe__epochs": 6}
    run = train_tiny(folder / "features", folder / "captions.json", folder / "run", **changes).run
    (folder / "mine.txt").write_text("My Gizmo = gizmo\n")
    return run, photos, folder / "mine.txt"


def test_the_command_gives_the_best_names_and_flags_by_the_runs_threshold(from_pictures, tmp_path):
    run, photos, mine = from_pictures
    line = "caption", photos[0].parent, "--run", run
    rows = json.loads(run_command(*line, "--json").stdout)
    threshold = RunFolder(run).review_below()
    assert [row["needs_review"] for row in rows] == [row["confidence"] < threshold for row in rows]
    assert sum(row["needs_review"] for row in rows[8:]) == 1  # of the four that it validated on
    scores = [name["score"] for name in rows[0]["names"]]
    assert scores == sorted(scores, reverse=True)
    assert 0 < sum(scores) <= 1.001
    rows = json.loads(run_command(*line, "--json", "--names", mine, "--only-names").stdout)
    assert rows[0]["names"] == [{"name": "My Gizmo", "score": 1}]
    run_command(*line, "--out", tmp_path / "out.csv")
    assert "another --names" in error_of(
        *line, "--out", tmp_path / "out.csv", "--names", mine, status=2
    )


def test_the_text_tower_runs_once_for_a_list(from_pictures, monkeypatch):
    run, photos, mine = from_pictures
    first = Captioner.load(run, names=mine).caption(photos[0])
    monkeypatch.setattr(TextTower, "__call__", lambda *_: pytest.fail("it ran again"))
    assert Captioner.load(run, names=mine).caption(photos[0]) == first


def test_other_weights_are_not_compared_with_the_published_text_tower(from_pictures):
    view = RunFolder(from_pictures[0]).stored.views["siglip"]
    tuned = replace(view, identity=view.identity | {"weights": "sha256:tuned"})
    with pytest.raises(SettingsError, match="a SigLIP's own weights"):
        lists.text_vectors(["a dog"], tuned)


def test_scores_with_ones_own_names_do_not_replace_the_plain_ones(from_pictures):
    run, _, mine = from_pictures
    options = [{}, {"names": mine}, {"names": mine, "only_names": True}]
    assert len({Evaluator.open(run, "val", **o).record()["variant"] for o in options}) == 3


def test_a_banned_word_does_not_come_in_as_a_name(run, world):
    predictor = Predictor.load(run, device="cpu")
    keys, codec = ["ocelot 0", "sea lion 0"], predictor.runs[0].codec
    [features] = load_batches(FeatureStore(world[0]), [keys], ["siglip"], CPU)
    automaton = Steering(ban="an, lion on").automaton(predictor.settings, codec)
    found = decode(encode(predictor.models, features), predictor.settings, None, automaton)
    for free, steered in zip(predictor(features), found, strict=True):
        assert re.search(r"\b(an|lion on)\b", predictor.text(free[0]))
        assert not any(re.search(r"\b(an|lion on)\b", predictor.text(h)) for h in steered)


@pytest.mark.parametrize("kind", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_bundle_keeps_the_names_that_it_was_made_with(from_pictures, tmp_path, kind):
    run, photos, mine = from_pictures
    bundle = write_bundle(run, tmp_path / "bundle", format=kind, names=mine).path
    assert_same_captions(run, bundle, photos[:3], names=mine)
    ours, theirs = (
        Captioner.load(path, **more).caption(photos[0])
        for path, more in ((run, {"names": mine}), (bundle, {}))
    )
    assert dict(theirs.names) == pytest.approx(dict(ours.names), abs=1e-3)
    assert theirs.needs_review == ours.needs_review is not None


def test_confidence_is_halved_for_a_caption_that_says_nothing_which_siglip_sees():
    codec = WordCodec().with_tokens(["a", "dog", "hotdog"]).with_names(NAMES)
    seen = BestNames([NAMES.index(Name("pug", "pugs", "a", "dog")), 1], [0.8, 0.1], 5)
    sentences = {"a pug": seen.by_place((2, 5)), "a dog": (2, 3), "a hotdog": (2, 4)}
    found = {
        text: confidence(Hypothesis(ids, 0, "forward", names=seen), np.log([0.5] * 3), codec)
        for text, ids in sentences.items()
    }
    assert found == pytest.approx({"a pug": 0.45, "a dog": 0.45, "a hotdog": 0.25})


def test_a_store_of_the_former_modern_backbone_goes_on_with_it(from_pictures, monkeypatch):
    run, photos, _ = from_pictures
    monkeypatch.setattr("extract.spec.FORMER_MODERN", str(run.parent / "siglip"))
    options = {"preset": "modern", "workers": 0, "device": "cpu"}
    assert extract_features(photos[0].parent, run.parent / "features", **options).unchanged == len(
        photos
    )


def test_a_likelihood_is_compared_only_among_models_with_the_same_names(world, named, run):
    plain = named.train("nameless", model__names="", xe__epochs=1)
    ours, theirs = (Evaluator.open(path, "val", device="cpu") for path in (run, plain))
    assert ours.predictor.runs[0].vocabulary.words == theirs.predictor.runs[0].vocabulary.words
    assert held_out_likelihood(ours).summary != held_out_likelihood(theirs).summary


def test_the_pairs_that_agree_least_are_left_out_and_counted(world, tmp_path, caplog):
    rows = [json.loads(line) for line in world[1].read_text().splitlines()]
    rows = [row | {"caption": f"a {SEEN[n % 12]}"} for n, row in enumerate(rows)]
    for wrong in (3, 40, 80):  # The last is held out.
        rows[wrong]["caption"] = "a unicorn"
    rows.append(rows[5] | {"caption": "a dragon"})
    (path := tmp_path / "teacher.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    changes = {"model__views": "siglip", "data__drop_worst": 0.05}
    tower = mock.Mock(side_effect=lambda texts, _: np.float16([*map(meaning, texts)]))
    with mock.patch.object(lists, "_encode", tower), caplog.at_level("INFO"):
        for epochs in (1, 2):
            run = train_tiny(world[0], path, tmp_path / "run", xe__epochs=epochs, **changes).run
    assert set(RunFolder(run).vocabulary.words) == {"a", *SEEN} and tower.call_count == 1
    assert "the 3 of 73 pairs" in caplog.text and "leaves 70 of 72 images" in caplog.text
    assert "70 training and 24 validation images" in caplog.text
    with pytest.raises(SettingsError, match="drop_worst needs a model that reads a view from Sig"):
        train_tiny(*make_data(tmp_path), tmp_path / "other", data__drop_worst=0.1)
