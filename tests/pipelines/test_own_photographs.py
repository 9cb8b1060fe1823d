"""From photographs with sidecar captions to the same sentences, through the commands."""

import json

import numpy as np
import pytest
from PIL import Image

from captioner import Captioner, draw_attention, write_report
from tests.support.commands import run_command
from tests.support.tiny import GRID_SETTINGS, as_options, make_image_run

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220)]
GERMAN = [
    "Rote Übergangsjacke (Größe XL) aus 100 % Nylon, mit Kapuze, zwei Außentaschen und einem "
    "Reißverschluss: „ideal für kühle Tage“, schreibt Müller & Söhne. Sie wiegt nur 450 g, lässt "
    "sich bei 30 °C waschen und kostet heute 149,99 € statt 199,00 €!",
    "Grüner Rucksack „Föhn“ für Tageswanderungen; er fasst 28 l, hat gepolsterte Träger, ein "
    "Fach für das iPad und eine Regenhülle. Maße: 52 × 30 × 21 cm. In der Schweiz kostet er "
    "CHF 89.–, in London dagegen leider noch £79 (ohne Versand).",
    "Blaue Tasse aus Meißner Porzellan, um 1920 von Hand bemalt – fast wie neu? Nur am Henkel "
    "fehlt etwas Gold [siehe Foto Nr. 3]. Sie fasst ¼ Liter, gehört NICHT in die Spülmaschine "
    "und geht für 35 € nur an Selbstabholer.",
]
CHINESE = [
    "一件红色的夹克（XL码），售价¥1,299。",
    "一只绿色的背包放在草地上，旁边有一部iPhone 15！",
    "桌上有一个蓝色的杯子，上面写着“你好”☕。",
]


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("english"))


@pytest.mark.slow
@pytest.mark.parametrize(("language", "sentences"), [("de", GERMAN), ("zh", CHINESE)])
def test_fine_tuning_gives_the_sentences_back_character_for_character(
    english, tmp_path, language, sentences
):
    assert all(len(sentence.split()) >= 40 for sentence in GERMAN)
    photos, store, run = (tmp_path / name for name in ("photos", "features", "run"))
    photos.mkdir()
    for number in range(60):
        pixels = np.random.default_rng(number).normal(COLOURS[number % 3], 10, (48, 64, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(photos / f"{number:02d}.png")
        (photos / f"{number:02d}.txt").write_text(sentences[number % 3] + "\n", "utf-8")
    extraction = "--preset", "light", "--views", "grid", "--workers", 0, *as_options(GRID_SETTINGS)
    run_command("extract", photos, "--out", store, *extraction, "--device", "cpu")
    settings = {"data.language": language, "xe.min_steps": 240, "xe.batch_size": 8}
    settings |= {"xe.learning_rate": 1e-2, "runtime.precision": "float32"}
    data = "--features", store, "--captions", photos, "--out", run, "--device", "cpu"
    run_command("train", *data, "--init", english, "--size", "own", *as_options(settings))

    for direction in ("forward", "backward"):
        options = "--format", "jsonl", "--set", f"decode.direction={direction}", "--device", "cpu"
        lines = run_command("caption", photos, "--run", run, *options).stdout.splitlines()
        assert [json.loads(line)["caption"] for line in lines] == sentences * 20

    caption = Captioner.load(run, device="cpu").caption(photos / "00.png", attention=True)
    shown = caption.to_json()
    words = sentences[0].split() if language == "de" else [*"一件红色的夹", "克（", "XL", "码），"]
    assert shown["words"][: len(words)] == words
    assert len(shown["attention"]["weights"]) == len(shown["words"])
    draw_attention(photos / "00.png", caption)
    report = write_report(run, tmp_path / "report.html", split="train", device="cpu")
    assert report.scores["run"]["Bleu_4"] > 0.99
