"""`--run hf:NAME`: any image-to-text model of the transformers library."""

import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import captioner
from captioner import Captioner
from pipelines.captioning.engines.on_transformers import shortened
from tests.support.commands import error_of, run_command
from tests.support.pretrained import END, SPECIAL, WORDS, save_pretrained
from tests.support.tiny import make_image_run, make_images

FAMILIES = ["blip", "git", "florence", "encoder-decoder", "chat"]
SHORT = {"decode.max_words": 6, "precision": "float32"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_pretrained(kind, tmp_path_factory.mktemp("models") / kind))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_images(Path("photos"), 5)


def reciting(name, words, **options):
    """The model is made to write these words. It also gives what each step had read."""
    loaded, read = Captioner.load(f"hf:{name}", device="cpu", **options), []
    network = loaded.engine._network
    generate, ids = network.generate, [(SPECIAL + WORDS).index(word) for word in words.split()]

    def force(so_far, scores):
        read.append([(SPECIAL + WORDS)[token] for token in so_far[0]])
        scores = torch.full_like(scores, -1e4)
        scores[:, [*ids, END][min(len(read) - 1, len(ids))]] = 0
        return scores

    def forced(logits_processor, **given):
        logits_processor.append(force)
        return generate(logits_processor=logits_processor, **given)

    network.generate = forced
    return loaded, read


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_batch_gets_the_captions_of_its_pictures_alone(kind, saved, photos):
    model = Captioner.load(f"hf:{saved(kind)}", device="cpu", settings=SHORT | {"beam": 2})
    together = [*model.caption_all(photos)]
    assert together == [model.caption(photo) for photo in photos]
    words = [word for caption in together for word in caption.text.split()]
    assert words and set(words) <= {*WORDS, "then"}
    assert all(len(caption.words) <= 6 and caption.confidence is None for caption in together)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_answer_has_no_prompt_no_special_token_and_no_broken_sentence(kind, saved, photos):
    prompt = None if kind == "encoder-decoder" else "a photo"
    for words, expected in [
        ("<s> a <unk> photo runs", "a photo runs"),
        ("a photo sits. a photo runs", "a photo sits. a photo runs"),
        ("a photo sits. a photo runs then, sits.", "a photo sits."),
    ]:
        model, read = reciting(saved(kind), words, prompt=prompt, settings=SHORT)
        assert model.caption(photos[0]).text == expected
    if kind in ("blip", "git"):
        assert read[0] == ["<s>", "a", "photo"]
    if kind == "chat":
        assert read[0] == ["<s>", *["<image>"] * 4, "a", "photo", "of"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog runs. It is 3.|5 m long", ("A dog runs.", True)),
        ('It says "Stop!" Mr. J. Smith| is', ('It says "Stop!"', True)),
        ("Two dogs run.| They", ("Two dogs run.", True)),
        ("It is a list. It has: 1. a| b", ("It is a list.", True)),
        ("一只狗在跑。它是|棕色的", ("一只狗在跑。", True)),
        ("A dog, which runs on a| lawn", ("A dog", False)),
        ("A dog runs on a la|wn", ("A dog runs on a", False)),
    ],
)
def test_a_long_answer_ends_at_its_last_boundary_before_the_limit(text, expected):
    assert shortened(text.replace("|", ""), text.index("|")) == expected


def test_answers_without_a_whole_sentence_are_counted(saved, photos, caplog):
    model, _ = reciting(saved("chat"), "a photo runs then, a photo of a photo", settings=SHORT)
    assert [caption.text for caption in model.caption_all(photos[:2])] == ["a photo runs then"] * 2
    assert "2 caption(s) had no whole sentence" in caplog.text
    model, _ = reciting(saved("chat"), "a photo runs then, a photo of a photo", settings=SHORT)
    model.caption(photos[0])
    assert "1 caption(s) had no whole sentence" in caplog.text


def test_a_job_resumes_only_with_the_same_model_and_prompt(saved):
    shutil.copytree(saved("chat"), "model")
    line = ["caption", "photos", "--run=hf:model", "--out=out.csv", "--sidecar", "--prompt=a"]
    line += ["--set=max_words=4", "--set=decode.method=sample", "--n-best=2", "--device=cpu"]
    assert "5 captioned" in run_command(*line).stdout
    assert Path("photos/000.txt").read_text().strip() in (first := Path("out.csv").read_text())
    assert "0 captioned, 5 unchanged" in run_command(*line, "--set=batch_size=1").stdout
    assert "another --prompt" in error_of(*line, "--prompt=photo", status=2)
    assert "another decode.top_k" in error_of(*line, "--set=top_k=3", status=2)
    run_command(*line, "--out=again.csv")
    assert Path("again.csv").read_text() == first
    save_pretrained("chat", Path("model"), seed=1)
    assert "another revision" in error_of(*line, status=2)


def test_the_server_answers_as_python_does(saved, photos):
    model = Captioner.load(f"hf:{saved('blip')}", device="cpu", settings=SHORT)
    from fastapi.testclient import TestClient  # late, for a GPU machine that lacks it

    from pipelines.server import create_app

    reply = TestClient(create_app(model)).post("/api/caption", content=photos[0].read_bytes())
    assert reply.json()["caption"] == model.caption(photos[0]).text


def test_text_is_pasted_and_other_steering_is_refused_by_name(saved, photos):
    model = Captioner.load(f"hf:{saved('blip')}", device="cpu", settings=SHORT)
    plain = model.caption(photos[0]).text
    assert model.caption(photos[0], prefix="ohwx", suffix=".").text == f"ohwx {plain}."
    for name in ("start_with", "require", "ban"):
        with pytest.raises(captioner.SettingsError, match=f"--{name.replace('_', '-')} is for"):
            model.caption(photos[0], **{name: "a"})
    with pytest.raises(captioner.SettingsError, match="min_words is for"):
        Captioner.load(f"hf:{saved('blip')}", settings={"decode.min_words": 2})


def test_a_card_gets_the_captions_of_the_cpu(saved, photos, cuda):
    name = f"hf:{saved('chat')}"
    on_cpu, on_card = (Captioner.load(name, device=d, settings=SHORT) for d in ("cpu", str(cuda)))
    assert on_card.engine._network.device.type == "cuda"
    assert on_card.caption(photos[0]) == on_cpu.caption(photos[0])


def test_evaluate_and_compare_caption_the_stores_pictures(saved, run):
    name, data = f"hf:{saved('chat')}", run.parent
    inputs = ["--features", data / "features", "--captions", data / "captions.jsonl"]
    line = ["evaluate", "--run", name, "--split=test", "--prompt=a", "--device=cpu"]
    assert "pass --features and --captions" in error_of(*line, status=2)
    scored = json.loads(run_command(*line, *inputs, "--json").stdout)
    assert scored["images"] == 2 and "cannot check" in scored["leakage"]
    assert Path(scored["results"]).parent == Path("chat-results")
    model = Captioner.load(name, prompt="a", device="cpu")
    expected = [model.caption(data / f"images/{number:03d}.png").text for number in (10, 11)]
    assert [row["caption"] for row in json.loads(Path(scored["results"]).read_text())] == expected
    systems = [run, name, scored["results"]]
    _, theirs, again = captioner.compare(systems, prompt="a", device="cpu", samples=100)
    assert theirs.scores == again.scores and theirs.scores["ROUGE_L"].value == scored["ROUGE_L"]
    assert name in run_command("compare", name, scored["results"], *inputs, "--device=cpu").stdout


def test_a_picture_that_has_changed_since_extraction_is_not_scored(saved, tmp_path):
    run = make_image_run(tmp_path / "data")
    inputs = {"features": run.parent / "features", "captions": run.parent / "captions.jsonl"}
    Image.new("RGB", (64, 48)).save(tmp_path / "data/images/010.png")
    with pytest.raises(captioner.CaptionerError, match=r"1 image\(s\) \(010.png\) have moved"):
        captioner.evaluate(f"hf:{saved('git')}", "test", **inputs)


def test_what_it_cannot_do_is_refused_by_name(saved, run):
    line = ["caption", "photos", f"--run=hf:{saved('encoder-decoder')}", "--device=cpu"]
    for option, cause in [
        ("--attention=figures", "has no attention"),
        ("--min-confidence=0.5", "--min-confidence needs scores"),
        ("--n-best=2", "--n-best 2 is above the 1"),
        ("--stage=xe", "--stage is for our own models"),
        ("--set=decode.ranking=joint", "decode.ranking is for our own models"),
        ("--set=tile=true", "did you mean 'tiles'"),
        ("--prompt=a", "takes no prompt"),
        (f"--run={run}", "takes no store or other --run"),
    ]:
        assert cause in error_of(*line, option, status=2)
    for command in (["caption", "photos", "--run"], ["evaluate", "--run"], ["compare"]):
        assert "take no --prompt" in error_of(*command, run, "--prompt=a", status=2)
    assert "no weights for torch" in error_of("bundle", line[2], "--out=bundle")


def test_a_model_that_cannot_be_used_gets_one_line(saved, monkeypatch):
    def error(name, *options):
        return error_of("caption", "photos", f"--run=hf:{name}", "--device=cpu", *options)

    assert "./absent: no such folder" in error("./absent")
    assert "holds no config.json" in error("photos")
    assert "a llama model does not turn images into text" in error(saved("language"))
    weights = Path(shutil.copytree(saved("git"), "model"), "model.safetensors")
    save_file({k: v for k, v in load_file(weights).items() if k != "output.bias"}, "fewer")
    Path("fewer").replace(weights)
    assert "lacks output.bias" in error("model")
    weights.write_bytes(weights.read_bytes()[:100])
    assert "transformers cannot load it" in error("model")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "name a smaller model" in error(saved("git"), "--set=precision=bfloat16")

    def refuse(*_, **__):
        raise type("RepositoryNotFoundError", (Exception,), {})

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    assert "the name is misspelt" in error("nobody/nothing")


def test_running_out_of_memory_names_the_setting(saved, photos):
    model = Captioner.load(f"hf:{saved('git')}", device="cpu")
    model.engine._network.generate = lambda **_: torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(captioner.CaptionerError, match="out of memory; lower --set batch_size"):
        model.caption(photos[0])


def test_code_that_comes_with_a_model_is_never_run(saved):
    folder = Path(shutil.copytree(saved("git"), "model"))
    (folder / "own.py").write_text("open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    line = ["caption", "photos/000.png", "--run=hf:model", "--device=cpu", "--set=max_words=2"]
    (folder / "config.json").write_text(json.dumps(config))
    run_command(*line)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert "needs its own code, which is never run" in error_of(*line)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_ray_writes_the_file_of_one_process(saved):
    line = ["caption", "photos", f"--run=hf:{saved('chat')}", "--device=cpu", "--set=max_words=4"]
    for workers in (0, 1):
        run_command(*line, f"--out={workers}.csv", f"--workers={workers}")
    assert Path("1.csv").read_text() == Path("0.csv").read_text()


@pytest.mark.slow
def test_a_real_chat_model_answers_its_prompt(shared_data):
    name, photo = "HuggingFaceTB/SmolVLM-256M-Instruct", shared_data / "images/flower.webp"
    prompt = "Describe this image in several short sentences."
    model = Captioner.load(f"hf:{name}", prompt=prompt, settings={"decode.max_words": 30})
    print(text := model.caption(photo).text)
    assert "flower" in text and text.endswith(".")
    assert not any(part in text for part in ("<", "Assistant", "Describe"))
    assert len(model.engine.fingerprint()["revision"]) == 40
