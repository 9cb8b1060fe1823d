import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw

from benchmarks.pointing import cells_on, nouns_of
from captioner import Attention, Caption, SettingsError, draw_attention
from captioner.text.codec import Word
from pipelines.captioning.caption import grid_boxes
from pipelines.commands import main
from tests.support.tiny import make_image_run

RED, BLUE = (255, 0, 0), (0, 0, 255)


def captioned(text, attention):
    return Caption(text, -1.0, "forward", candidates=(), attention=attention)


def halves(size=(400, 200)):
    picture = Image.new("RGB", size, RED)
    picture.paste(BLUE, (size[0] // 2, 0, *size))
    return picture


def fully_lit(figure, colour):
    """The count of such pixels in each tile of a figure of three."""
    close = np.abs(np.asarray(figure).astype(int) - colour).max(-1) < 40
    return [int(part.sum()) for part in np.array_split(close, 3, axis=1)]


@pytest.mark.parametrize("view", ["regions", "grid", "wide"])
def test_each_word_lights_its_own_part_in_reading_order(view):
    shape = (2, 6) if view == "wide" else None
    if shape:
        boxes, weights = grid_boxes(400, 200, shape), np.eye(12)[[6 + 1, 4]]
        assert boxes[6 + 1].round().tolist() == [67, 100, 133, 200]
    elif view == "regions":
        boxes, weights = np.array([[0, 0, 200, 200], [200, 0, 400, 200]]), np.eye(2)
    else:
        boxes, weights = grid_boxes(400, 200, (7, 7)), np.eye(49)[[3 * 7 + 1, 3 * 7 + 5]]
    attention = Attention(view, boxes, weights, shape)
    figure = draw_attention(halves(), captioned("red blue", attention))
    whole, first, second = fully_lit(figure, RED)
    assert whole > first > 0 == second
    whole, first, second = fully_lit(figure, BLUE)
    assert whole > second > 0 == first


def test_overlapping_boxes_add_up():
    boxes = np.array([[0, 0, 200, 200], [0, 0, 200, 200], [200, 0, 400, 200]])
    weights = np.array([[0.3, 0.3, 0.4]] * 2)
    figure = draw_attention(halves(), captioned("a b", Attention("regions", boxes, weights)))
    assert fully_lit(figure, RED)[1] > 0 == fully_lit(figure, BLUE)[1]


@pytest.mark.parametrize("size", [(1, 1), (2000, 40), (40, 2000)])
def test_odd_shapes_long_words_and_stray_boxes_are_drawn(size):
    words = ["naïve", "犬", "x" * 60, *["a"] * 15]
    boxes = np.array([[-5, -5, 1e4, 1e4], [3000, 3000, 3000, 3000]])
    attention = Attention("regions", boxes, np.eye(2)[np.arange(len(words)) % 2])
    figure = draw_attention(Image.new("RGB", size, RED), captioned(" ".join(words), attention))
    assert (np.asarray(figure) == RED).all(-1).any()


def test_the_figure_says_what_its_light_is(monkeypatch):
    lines = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda *given, **_: lines.append(given[2]))
    attention = Attention("regions", np.array([[0, 0, 9, 9]]), np.ones((1, 1)))
    draw_attention(halves(), captioned("red", attention))
    assert "the decoder's attention, which need not lie on the thing" in " ".join(lines)


def test_the_pointing_game_finds_each_noun_and_the_cells_of_its_object():
    words = [Word(text, slice(0)) for text in ("A", "dog", "and", "a", "hot", "dog.")]
    assert [*nouns_of(words)] == [(1, "dog", "dog"), (5, "hot dog", "hot dog")]
    boxes = np.array([[0, 0, 60, 140], [240, 140, 300, 200]])
    assert cells_on(boxes, (300, 200), (2, 3)).tolist() == [True, False, False, False, False, True]


def test_a_caption_without_attention_is_refused():
    with pytest.raises(SettingsError, match="attention=True"):
        draw_attention(halves(), captioned("a dog", None))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("figures"))


def caption(run, *arguments):
    return CliRunner().invoke(main, ["caption", "--run", str(run), *map(str, arguments)])


def test_namesakes_keep_their_own_figures_in_one_call_or_several(run, tmp_path):
    for name in ("a/001.png", "a/001.jpg", "b/001.png", "c/001.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(run.parent / "images/001.png", tmp_path / name)
    out = tmp_path / "figures/new"
    for folders, expected in [("ab", 3), ("c", 4), ("c", 4)]:
        result = caption(run, *(tmp_path / folder for folder in folders), "--attention", out)
        assert result.exit_code == 0, result.output
        assert len(list(out.glob("001-*.png"))) == expected


def test_figures_leave_the_output_as_it_was_and_pass_over_a_broken_file(run, tmp_path):
    images = shutil.copytree(run.parent / "images", tmp_path / "images")
    (images / "002.png").write_bytes(b"not an image")
    plain = caption(run, images, "--json")
    drawn = caption(run, images, "--json", "--attention", tmp_path / "out")
    assert (drawn.exit_code, drawn.stdout) == (3, plain.stdout)
    stems = [entry["image"][-7:-4] for entry in json.loads(drawn.stdout)]
    assert "002" not in stems
    assert sorted(path.name[:3] for path in (tmp_path / "out").iterdir()) == stems


def test_bad_options_are_refused_in_one_line(run, tmp_path):
    image = run.parent / "images/001.png"
    assert caption(run, image, "--attention", image).exit_code == 2
    assert "belongs to the run" in caption(run, image, "--attention", run / "tensorboard").stderr
    assert caption(run, image, "--font", image).exit_code == 2
    result = caption(run, image, "--attention", tmp_path, "--font", image)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: {image}: not a font")
