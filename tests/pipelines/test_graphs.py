"""Relations between regions, and the captions' scene graphs: files, parsing and raw images."""

import json
import sys

import numpy as np
import pytest

from captioner import Captioner, evaluate, write_report
from captioner.data.graphs.parsing import graph_of
from captioner.data.graphs.relations import Relation, Relations
from captioner.data.graphs.scene_graphs import SceneGraph
from captioner.runs import Run
from extract.base.errors import CaptionerError, SettingsError
from extract.store import ViewRecord
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_data, make_image_run, side_files, train_tiny

SEMANTIC = {"model__graph": "semantic"}


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path)


def test_a_box_finds_its_region_and_what_is_left_out_is_counted(tmp_path, caplog):
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [21, 0, 31, 10]], np.float32)
    relations = [
        Relation(0, "on", (21.0, 1.0, 31.0, 10.0), 1),
        Relation(0, "under", 2, 1),
        Relation((0.0, 0.0, 10.0, 20.0), "under", 1, 1),  # an IoU of exactly a half
        Relation((0.0, 0.0, 10.0, 21.0), "on", 1, 1),
        Relation(1, "rare", 0, 1),
    ]
    (path := tmp_path / "relations.jsonl").write_text(relation())
    linker = Relations(path, "regions", ["on", "under"])
    edges = linker.edges(ViewRecord("", np.zeros((3, 1)), boxes), relations)
    assert edges.tolist() == [[0, 2, 1], [0, 1, 2]]
    linker.report()
    assert "of 5 relations" in caplog.text and caplog.text.count("1 for ") == 3


def test_a_file_as_other_programs_save_it(tmp_path):
    line = relation(subject=2.0, predicate="A\u0300  CÔTÉ", object=0).replace("001", " 7")
    (path := tmp_path / "relations.jsonl").write_text(f"\n{line}\n", "utf-16", newline="\r\n")
    assert Relations(path, "regions").of_image("photos/7.jpg") == [Relation(2, "à côté", 0, 2)]


def relation(**changes):
    one = {"subject": 0, "predicate": "on", "object": 1} | changes
    return json.dumps({"image": "001.jpg", "relations": [one]})


@pytest.mark.parametrize(
    ("model", "line", "cause"),
    [
        ("gcn-lstm", '{"image": "001.jpg", "relations": [', "not valid JSON"),
        ("gcn-lstm", "[1]", 'an object with an "image"'),
        ("gcn-lstm", '{"image": "001.jpg"}', '"relations" must be a list'),
        ("gcn-lstm", '{"image": "001.jpg", "relations": [[0, "on", 1]]}', 'needs a "subject"'),
        ("gcn-lstm", relation(predicate=3), "a predicate must be text"),
        ("gcn-lstm", relation(object=3), "names region 3, of an image with 0 to 2"),
        *(
            ("gcn-lstm", relation(object=end), "neither a region's index")
            for end in (-1, 0.5, True, "1", [1, 2, 3], [5, 5, 1, 9], [0, 0, 1, float("nan")])
        ),
        ("sgae", '{"image": "001.jpg", "nodes": []}', 'a graph needs "objects"'),
        ("sgae", '{"image": "001.jpg", "objects": "dog"}', '"objects" must be a list'),
        ("sgae", '{"image": "001.jpg", "objects": [""]}', "each object must be text"),
        ("sgae", '{"image": "001.jpg", "relations": [["a", "b"]]}', "subject, predicate, object"),
    ],
)
def test_a_bad_line_is_refused_with_its_file_and_number(model, line, cause, data, tmp_path):
    files = side_files(data[1], model, semantic=True)
    [path] = files.values()
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:2], line, *lines[2:]]))
    with pytest.raises(CaptionerError, match=rf"{path.name}, line 3\b.*{cause}"):
        train_tiny(
            *data, tmp_path / "run", model, options=files, **SEMANTIC if "gcn" in model else {}
        )


def test_files_are_neither_missed_nor_ignored_nor_changed_in_silence(data, tmp_path, monkeypatch):
    relations, graphs = (side_files(data[1], m, semantic=True) for m in ("gcn-lstm", "sgae"))
    with pytest.raises(SettingsError, match="pass --relations"):
        train_tiny(*data, tmp_path / "a", "gcn-lstm", **SEMANTIC)
    for files in (relations, graphs):
        with pytest.raises(SettingsError, match="would not be used"):
            train_tiny(*data, tmp_path / "a", "gcn-lstm", options=files)
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(CaptionerError, match=r"--graphs FILE.*pip install spacy"):
        train_tiny(*data, tmp_path / "a", "sgae", options={"graphs": None})

    run = train_tiny(*data, tmp_path / "run", "gcn-lstm", options=relations, **SEMANTIC).run
    assert Run(run).record.labels == {"predicates": ["near"]}
    lines = relations["relations"].read_text().splitlines()
    relations["relations"].write_text("\n".join(lines[:-2]))
    with pytest.raises(CaptionerError, match="the file of --relations differs"):
        train_tiny(*data, run, "gcn-lstm", options=relations, **SEMANTIC)
    with pytest.raises(CaptionerError, match=r"no line for 1 image\(s\) \(035.jpg\)"):
        evaluate(run, "test")


def test_moved_relations_are_given_to_the_runs_that_read_them(data, tmp_path):
    files = side_files(data[1], "gcn-lstm", semantic=True)
    semantic = train_tiny(*data, tmp_path / "semantic", "gcn-lstm", options=files, **SEMANTIC).run
    spatial = train_tiny(*data, tmp_path / "spatial", "gcn-lstm").run
    expected = {run.name: evaluate(run).scores.overall for run in (spatial, semantic)}
    moved = files["relations"].rename(tmp_path / "moved.jsonl")
    line = "report", "--out", tmp_path / "report.html", "--json", "--run", spatial
    assert "pass --relations" in error_of(*line, "--run", semantic)
    result = run_command(*line, "--run", semantic, "--relations", moved)
    assert json.loads(result.stdout)["scores"] == expected
    assert "drop --relations" in error_of(*line, "--relations", moved, status=2)
    compared = run_command(
        "compare", spatial, semantic, "--split=val", "--relations", moved, "--json"
    )
    swept = run_command("sweep", "decode.beam=3", "--run", semantic, "--relations", moved, "--json")
    cider = pytest.approx(expected["semantic"]["CIDEr"])
    assert json.loads(compared.stdout)["systems"][1]["scores"]["CIDEr"]["value"] == cider
    assert json.loads(swept.stdout)[0]["CIDEr"] == cider


@pytest.mark.parametrize("name", ["lstm-a", "gcn-lstm", "sgae", "rfnet", "arnet", "m2"])
def test_a_raw_image_gets_the_caption_of_its_stored_features(name, tmp_path, caplog):
    views = ("grid", "second") if name == "rfnet" else ("grid",)
    run = make_image_run(tmp_path, name, views, xe__epochs=1, scst__epochs=1)
    stored, captioner = evaluate(run).captions, Captioner.load(run, device="cpu")
    for image, expected in stored.items():
        caption = captioner.caption(tmp_path / "images" / image, attention=name != "lstm-a")
        assert caption.text == expected
        assert name == "lstm-a" or np.allclose(caption.attention.weights.sum(1), 1, atol=1e-3)
    assert captioner.engine.has_attention == (name != "lstm-a")
    assert (f"{name}: it " in caplog.text) == (name == "rfnet")


@pytest.mark.slow
def test_the_two_graphs_caption_raw_images_as_a_weighted_ensemble(tmp_path):
    spatial = make_image_run(tmp_path, "gcn-lstm", ("regions",))
    data = tmp_path / "features", tmp_path / "captions.jsonl"
    files = side_files(data[1], "gcn-lstm", semantic=True)
    semantic = train_tiny(*data, tmp_path / "semantic", "gcn-lstm", options=files, **SEMANTIC).run
    stored = evaluate([semantic, spatial], settings={"weights": "0.7,0.3"}).captions
    command = ["caption", "--run", semantic, "--run", spatial, "--set", "decode.weights=0.7,0.3"]
    said = run_command(*command, *(tmp_path / "images" / name for name in stored), "--json")
    assert [row["caption"] for row in json.loads(said.stdout)] == [*stored.values()]
    new = (tmp_path / "images" / "000.png").rename(tmp_path / "new.png")
    assert "has no line for 1 image" in error_of(*command, new)
    (other := tmp_path / "new.jsonl").write_text('{"image": "new.png", "relations": []}')
    run_command(*command, new, "--relations", other)
    assert "has 2 for 1 run" in error_of(*command[:3], *command[5:], new, status=2)
    assert write_report(semantic, tmp_path / "report.html").shown == 2


def test_the_rules_that_turn_a_parse_into_a_graph():
    spacy = pytest.importorskip("spacy")
    parse = """two two NUM nummod 1|men man NOUN ROOT 1|and and CCONJ cc 1|a a DET det 4
        |girl girl NOUN conj 1|sitting sit VERB acl 1|next next ADV advmod 5|to to ADP prep 6
        |Tom Tom PROPN poss 11|'s 's PART case 8|brown brown ADJ amod 11|dog dog NOUN pobj 7
        |with with ADP prep 11|tennis tennis NOUN compound 14|balls ball NOUN pobj 12
        |that that PRON nsubj 16|hit hit VERB relcl 14|walls wall NOUN dobj 16"""
    words, lemmas, pos, deps, heads = map(list, zip(*map(str.split, parse.split("|")), strict=True))
    sentence = spacy.tokens.Doc(
        spacy.vocab.Vocab(), words, lemmas=lemmas, pos=pos, deps=deps, heads=[*map(int, heads)]
    )
    assert SceneGraph.merged([graph_of(sentence)]) == SceneGraph(
        ("ball", "dog", "girl", "man", "tom", "wall"),
        (("ball", "tennis"), ("dog", "brown"), ("man", "sit"), ("man", "two")),
        (
            ("ball", "hit", "wall"),
            ("dog", "with", "ball"),
            ("man", "sit next to", "dog"),
            ("tom", "have", "dog"),
        ),
    )
