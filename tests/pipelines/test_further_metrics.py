"""Languages, results in any format, CHAIR, diversity and SigLIP, through the commands."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from captioner import Clip, Siglip, extract_features, score_results
from captioner.data.features import load_batches
from captioner.metrics.results import write_results
from captioner.runs import Run
from captioner.training.rewards import Samples, agreement_reward
from extract.store import FeatureStore
from tests.extract.test_backbones import CROPPED, TEXT, VISION, pillow_processor, saved
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_data, make_image_run, make_images, make_run, train_tiny

CHINESE = {1: "一只狗在草地上跑。", 2: "两个男人在打篮球。"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


@pytest.mark.parametrize("command", ["score", "compare"])
def test_chinese_is_scored_in_its_language_and_never_as_english(command):
    write_results("truth.json", CHINESE)
    write_results("found.json", CHINESE | {1: "一只猫在草地上跑"})
    line = command, "found.json", "--captions", "truth.json"
    assert "--language zh" in error_of(*line)
    found = printed(*line, "--language", "zh")
    record = found["systems"][0]["record"] if command == "compare" else found
    bleu = (
        found["systems"][0]["scores"]["Bleu_1"]["value"] if "systems" in found else found["Bleu_1"]
    )
    assert bleu == pytest.approx(15 / 16)
    assert (record["language"], record["tokenizer"]) == ("zh", "characters")
    assert "English only" in error_of(*line, "--language", "zh", "--metrics", "meteor", status=2)


def test_frequencies_belong_to_their_tokenizer():
    write_results("truth.json", CHINESE)
    run_command("frequencies", "truth.json", "--language", "zh", "--out", "counts.json")
    line = "score", "truth.json", "--captions", "truth.json", "--frequencies", "counts.json"
    assert printed(*line, "--language", "zh")["CIDEr"] == pytest.approx(10)
    write_results("truth.json", {1: "a dog"})
    assert "the same --language" in error_of(*line)


def test_whatever_caption_prints_can_be_scored(tmp_path):
    run = make_image_run(tmp_path, "att2in")
    caption = "caption", "images", "--run", run, "--device", "cpu"
    score = "score", "found", "--captions", "captions.jsonl"
    scores = []
    for form in ("--json", *(f"--format={f}" for f in ("text", "jsonl", "csv", "coco"))):
        (tmp_path / "found").write_text(run_command(*caption, form).stdout)
        found = printed(*score)
        scores.append((found["images"], found["ROUGE_L"]))
    assert scores == [(12, scores[0][1])] * 5 and scores[0][1] > 0
    for form in ("--json", "--format=jsonl", "--format=csv"):
        (tmp_path / "found").write_text(run_command(*caption, form, "--n-best", 3).stdout)
        found = printed(*score, "--metrics", "rouge,diversity")
        assert (found["n_best"], found["ROUGE_L"]) == (3, scores[0][1])


def test_evaluate_looks_beyond_cider(tmp_path):
    line = "evaluate", "--run", make_run(tmp_path), "--split", "val", "--device", "cpu"
    found = printed(*line, "--metrics", "chair,diversity", "--n-best", 2, "--out", "found.json")
    texts = [row["caption"] for row in json.loads((tmp_path / "found.json").read_text())]
    rows = map(json.loads, (tmp_path / "captions.jsonl").read_text().splitlines())
    learned = {row["caption"] for row in rows if row["split"] == "train"}
    assert found["novel"] == np.mean([text not in learned for text in texts])
    assert (found["n_best"], found["vocabulary"]) == (2, len({*" ".join(texts).split()}))
    assert "mentions against the references" in run_command(*line, "--metrics", "chair").stdout
    assert "is for chair" in error_of(*line, "--instances", "found.json", status=2)


def test_compare_knows_that_less_chair_is_better():
    write_results("truth.json", dict.fromkeys(range(20), "a dog"))
    write_results("wrong.json", dict.fromkeys(range(20), "a cat"))
    line = "compare", "truth.json", "wrong.json", "--captions", "truth.json", "--metrics", "chair"
    assert run_command(*line).stdout.count("worse") == 2


@pytest.fixture
def siglip(tmp_path):
    folder = tmp_path / "siglip"
    _, processor, _ = saved("siglip", folder)
    words = {word: n for n, word in enumerate(["<pad>", "<unk>", "a", "red", "dog", "cat"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return folder, processor


def test_agreement_is_the_librarys_own_cosine_from_pictures_or_a_store(siglip, tmp_path):
    from transformers import SiglipModel

    (folder, processor), paths = siglip, make_images(tmp_path / "images", 2)
    write_results("found.json", {paths[0].name: "A red dog", paths[1].name: "a cat"})
    ids = torch.tensor([[2, 3, 4] + [0] * 61, [2, 5] + [0] * 62])
    pixels = processor(images=[*map(Image.open, paths)], return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        output = SiglipModel.from_pretrained(folder)(input_ids=ids, pixel_values=pixels)
    expected = (output.text_embeds * output.image_embeds).sum(1).mean().item()

    line = "score", "found.json", "--metrics", "siglip", "--siglip-model", folder, "--device", "cpu"
    assert "needs the images" in error_of(*line, status=2)
    found = printed(*line, "--images", "images")
    assert (found["SigLIP"], found["siglip_stored"]) == (pytest.approx(expected, abs=1e-4), 0)

    settings = {"siglip.backbone": str(folder), "siglip.side": 2}
    extract_features("images", "store", preset="modern", settings=settings, workers=0, device="cpu")
    shutil.rmtree("images")
    found = printed(*line, "--features", "store")
    assert (found["SigLIP"], found["siglip_stored"]) == (pytest.approx(expected, abs=1e-3), 2)


def test_the_agreement_reward_is_the_metric_and_trains_with_text(siglip, tmp_path):
    paths, settings = make_images(tmp_path / "images"), {"siglip.backbone": str(siglip[0])}
    extract_features("images", "store", preset="modern", settings=settings, workers=0, device="cpu")
    texts = {path.name: ("a red dog", "a cat")[n % 2] for n, path in enumerate(paths)}
    rows = (f"{k},{text},{'train' if k < '008' else 'val'}" for k, text in texts.items())
    (tmp_path / "all.csv").write_text("\n".join(["image,caption,split", *rows]))
    (text := tmp_path / "text.txt").write_text("a red cat")
    changes = {"scst__epochs": 1, "scst__reward": "agreement", "runtime__precision": "bfloat16"}
    changes["scst__drift_penalty"] = 0.1
    run = Run(train_tiny("store", "all.csv", "run", options={"text": text}, **changes).run)
    assert 0 < max(abs(entry.get("reward", 0)) for entry in run.log()) < 1

    write_results("found.json", texts)
    metrics = [Siglip(model=siglip[0], device="cpu"), Clip(model=siglip[0], device="cpu")]
    rows = score_results("found.json", metrics=metrics, features="store").scores.per_image.values()
    cosines, cpu = [row["SigLIP"] for row in rows], torch.device("cpu")
    assert all(row.keys() == {"SigLIP", "Agreement"} for row in rows)
    [features] = load_batches(FeatureStore("store"), [[*texts]], ["siglip"], cpu)
    ids = [[run.codec.encode(text)] * 2 for text in texts.values()]
    found = agreement_reward(run, cpu)(Samples([*texts], (), features, ids, run.codec))
    assert found == pytest.approx(np.repeat(cosines, 2), abs=1e-5)


def test_clipscore_follows_its_paper_and_only_its_model_has_its_name(tmp_path, monkeypatch):
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(3)
    text = TEXT | {"bos_token_id": 2, "eos_token_id": 0, "pad_token_id": 0}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=VISION, projection_dim=3)).eval()
    model.visual_projection.weight.data[0] *= -1  # so that some cosines are negative
    processor = pillow_processor("CLIPImageProcessor")(**CROPPED)
    words = ["<end>", "<unk>", "a", "photo", "depicts", "red", "dog", "cat"]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 0)])
    model.save_pretrained(folder := tmp_path / "clip")
    processor.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<end>"}))

    paths, truths = make_images(tmp_path / "images"), ["a red cat", "dog"]
    texts = {p.name: ("red dog", "cat", "a dog cat")[n % 3] for n, p in enumerate(paths)}
    write_results("found.json", texts)
    (tmp_path / "truth.json").write_text(json.dumps(dict.fromkeys(texts, truths)))
    tokenizer.enable_padding()
    prompts = [f"a photo depicts {text}" for text in (*texts.values(), *truths)]
    ids = torch.tensor([sentence.ids for sentence in tokenizer.encode_batch(prompts)])
    with torch.no_grad():
        pixels = processor(images=[*map(Image.open, paths)], return_tensors="pt")
        output = model(input_ids=ids, **pixels)
    own, theirs = output.text_embeds[:-2], output.text_embeds[-2:]
    alone = 2.5 * (own * output.image_embeds).sum(1).clamp(min=0)
    nearest = (own @ theirs.T).amax(1).clamp(min=0)
    assert 0 < (alone > 0).sum() < len(paths)

    line = "score", "found.json", "--metrics", "clip", "--images", "images", "--device", "cpu"
    found = printed(*line, "--clip-model", folder, "--captions", "truth.json")
    assert (
        found["Agreement"] == pytest.approx(alone.mean().item(), abs=1e-4)
        and "CLIPScore" not in found
    )
    both = (2 * alone * nearest / (alone + nearest)).nan_to_num()
    assert found["RefAgreement"] == pytest.approx(both.mean().item(), abs=1e-4)
    monkeypatch.setattr(Clip, "default_model", str(folder))
    assert printed(*line)["CLIPScore"] == found["Agreement"]


def test_a_metric_of_ones_own_is_scored_and_compared(tmp_path):
    source = "needs_references = False\ndef metric(captions, images): return map(len, captions)"
    (tmp_path / "Long.py").write_text(source)
    write_results("short.json", {1: "a", 2: "a b"})
    write_results("long.json", {1: "a dog", 2: "a b c"})
    assert printed("score", "short.json", "--metrics", "Long.py")["Long.py"] == 2
    systems = printed("compare", "short.json", "long.json", "--metrics", "Long.py")["systems"]
    assert systems[1]["differences"]["Long.py"]["value"] == 3
    assert "one name" in error_of("score", "short.json", "--metrics", "Long.py,b/Long.py", status=2)


@pytest.mark.slow
def test_the_published_siglip_prefers_a_photographs_own_caption(shared_data):
    document = json.loads((shared_data / "coco" / "captions_train2017.json").read_text())
    names = {image["id"]: image["file_name"] for image in document["images"][:6]}
    texts = {
        names[a["image_id"]]: a["caption"]
        for a in document["annotations"]
        if a["image_id"] in names
    }
    metric, found = Siglip(shared_data / "coco" / "train2017", device="cpu"), []
    for shift in (0, 1):
        write_results(
            "found.json", dict(zip(texts, np.roll([*texts.values()], shift), strict=True))
        )
        scores = score_results("found.json", metrics=[metric]).scores.per_image
        found.append(np.array([row["SigLIP"] for row in scores.values()]))
    assert (found[0] > found[1]).all()


def test_novelty_reads_the_text_as_training_did(tmp_path):
    store, captions = make_data(tmp_path)
    (text := tmp_path / "text.csv").write_text("image,en,de\nx.jpg,a cat runs,eine Katze rennt\n")
    captions.write_text(captions.read_text().replace('"caption"', '"en"'))
    options = {"text": text, "caption_column": "en"}
    run = train_tiny(store, captions, tmp_path / "run", "att2in", options=options).run
    assert 0 <= printed("evaluate", "--run", run, "--metrics", "diversity")["novel"] <= 1
