"""Our side of METEOR and SPICE, with a stand-in for Java."""

import subprocess
import zipfile
from pathlib import Path

import pytest

from captioner.metrics import spice
from captioner.metrics.scoring import check_metrics, score_captions
from extract.base.errors import CaptionerError
from tests.support.java import hide_java, stand_in_java

CANDIDATES = {"a": "A dog\rruns.", "b": "Two cats"}
REFERENCES = {"a": ["A dog runs"], "b": ["A bird", "A plane"]}


@pytest.fixture
def corenlp(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    spice.corenlp_folder().mkdir(parents=True)
    for suffix in ("", "-models"):
        zipfile.ZipFile(spice.corenlp_folder() / f"stanford-corenlp-3.6.0{suffix}.jar", "w").close()


@pytest.mark.parametrize("metric", ["meteor", "spice"])
def test_missing_java_is_reported_first(metric, monkeypatch, tmp_path):
    hide_java(monkeypatch, tmp_path)
    with pytest.raises(CaptionerError, match="needs Java, and there is none on the PATH"):
        score_captions({}, {}, ["bleu", metric])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(CaptionerError, match="install the 'java' extra"):
        check_metrics(["meteor"])


@pytest.mark.parametrize(
    ("version", "message"),
    [("17.0.1", "needs Java 8 or 11.* is Java 17"), ("1.8.0_392", "run: captioner setup-spice")],
)
def test_spice_checks_java_and_corenlp(tmp_path, monkeypatch, version, message):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    stand_in_java(tmp_path, monkeypatch, "", version)
    with pytest.raises(CaptionerError, match=message):
        check_metrics(["spice"])


@pytest.mark.parametrize("metric", ["meteor", "spice"])
def test_a_crash_shows_javas_error_and_spares_the_rest(tmp_path, monkeypatch, corenlp, metric):
    stand_in_java(tmp_path, monkeypatch, "sys.exit('OutOfMemoryError: heap\\n\\tat Main.main')")
    scores = score_captions(CANDIDATES, REFERENCES, [metric, "rouge"])
    assert scores.overall == {"ROUGE_L": 0.5}
    assert scores.failures[metric].endswith("status 1: OutOfMemoryError: heap")


@pytest.mark.parametrize("metric", ["meteor", "spice"])
def test_a_hang_is_ended(tmp_path, monkeypatch, corenlp, metric):
    stand_in_java(tmp_path, monkeypatch, "time.sleep(600)")
    scores = score_captions(CANDIDATES, REFERENCES, [metric, "rouge"], timeout=0.2)
    assert scores.overall == {"ROUGE_L": 0.5}
    assert "stopped after 0.2 seconds" in scores.failures[metric]


@pytest.mark.parametrize(
    ("metric", "body", "message"),
    [
        ("meteor", "for _ in sys.stdin: print('what?\\n' * 3, flush=True)", "other than scores"),
        ("spice", "", "did not score every image"),
    ],
)
def test_a_senseless_reply_is_a_failure(tmp_path, monkeypatch, corenlp, metric, body, message):
    stand_in_java(tmp_path, monkeypatch, body)
    assert message in score_captions(CANDIDATES, REFERENCES, [metric]).failures[metric]


def test_spice_gets_tokens_and_its_scores_find_their_images(tmp_path, monkeypatch, corenlp):
    body = f"""
        arguments = sys.argv[1:]
        assert os.getcwd() != {str(Path.cwd())!r} and "site-packages" not in os.getcwd()
        assert all(map(os.path.isfile, arguments[arguments.index("-cp") + 1].split(os.pathsep)))
        images = json.load(open(arguments[arguments.index("-out") - 1]))
        scores = [
            dict(image_id=i["image_id"], scores=dict(All=dict(f=int(i["test"] in i["refs"]))))
            for i in reversed(images)
        ]
        with open(arguments[arguments.index("-out") + 1], "w") as file:
            json.dump(scores, file)
    """
    stand_in_java(tmp_path, monkeypatch, body)
    scores = score_captions(CANDIDATES, REFERENCES, ["spice"])
    assert (scores.failures, scores.overall) == ({}, {"SPICE": 0.5})
    assert scores.per_image == {"a": {"SPICE": 1}, "b": {"SPICE": 0}}


def test_java_is_asked_its_version_once_until_it_changes(tmp_path, monkeypatch, corenlp):
    stand_in_java(tmp_path, monkeypatch, "")
    popen, commands = subprocess.Popen, []
    monkeypatch.setattr(subprocess, "Popen", lambda c, **o: commands.append(c[1]) or popen(c, **o))
    score_captions(CANDIDATES, REFERENCES, ["meteor", "spice"])
    assert commands == ["-version", "-Xmx2G", "-Xmx8G"]
    stand_in_java(tmp_path, monkeypatch, "", version="17.0.10")
    with pytest.raises(CaptionerError, match="is Java 17"):
        check_metrics(["spice"])
