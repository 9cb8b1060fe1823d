import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pipelines import Captioner, write_report
from pipelines.server import Limits, create_app
from tests.support.pages import MARKUP, chromium, report_data, serving, visit
from tests.support.tiny import make_image_run, make_run, train_tiny

pytestmark = pytest.mark.slow

PHONE, WIDE = {"width": 320, "height": 640}, {"width": 1280, "height": 800}
ALPHAS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.filter((_, n) => n % 4 == 3).join()"""
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a two-way model on regions and a one-way model on the grid."""
    folder = tmp_path_factory.mktemp("report")
    first = make_run(folder, xe__epochs=6)
    data = folder / "features", folder / "captions.jsonl"
    second = train_tiny(*data, folder / "<b>second", "att2in", model__views="grid").run
    rows = [
        {"image": f"{n:03d}.jpg", "caption": caption}
        for n, caption in enumerate(
            ["a red dog runs", "a red cat runs on the grass", "a blue horse", MARKUP, "Ü" * 200]
        )
    ]
    captions = folder / "shown.jsonl"
    captions.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_report([first, second], folder / "report.html", captions=captions).path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def photo(run):
    return run.parent / "images/001.png"


@pytest.fixture(scope="module")
def captioner(run):
    return Captioner.load(run, device="cpu")


@pytest.fixture(scope="module")
def url(captioner):
    with serving(create_app(captioner, Limits(upload_bytes=100_000))) as address:
        yield address


def names(page):
    return page.locator("article:visible h3").all_inner_texts()


def test_the_gallery_sorts_and_searches(browser, report):
    scores = {c["name"]: [run["score"] for run in c["runs"]] for c in report_data(report)["cards"]}
    assert len({first for first, _ in scores.values()}) > 1
    with visit(browser, report.as_uri(), offline=True) as page:
        for order, rank in {
            "worst 0": lambda name: scores[name][0],
            "best 1": lambda name: -scores[name][1],
            "behind 1": lambda name: scores[name][1] - scores[name][0],
            "name": lambda name: name,
        }.items():
            page.get_by_label("Sort by").select_option(order)
            assert names(page) == sorted(sorted(scores), key=rank)
        for words, expected in {"üü": ["004.jpg"], "002 HORSE": ["002.jpg"], "zebra": []}.items():
            page.get_by_label("Search").fill(words)
            assert names(page) == expected
            expect(page.get_by_role("status")).to_have_text(f"{len(expected)} of 5")


def test_pointing_at_a_word_lights_what_it_attended_to(browser, report):
    card = report_data(report)["cards"][0]
    regions, grid = card["runs"]
    with visit(browser, report.as_uri()) as page:
        article = page.locator("article", has_text=card["name"])
        shade, (first, second) = article.locator("canvas"), article.get_by_role("toolbar").all()
        expect(shade).to_be_hidden()
        for word, weights in enumerate(regions["attention"]["weights"]):
            first.get_by_role("button").nth(word).hover()
            frame, drawn = (article.locator(s).bounding_box() for s in (".frame", ".strongest"))
            left, top, *_ = regions["attention"]["boxes"][weights.index(max(weights))]
            assert drawn["x"] - frame["x"] == pytest.approx(frame["width"] * left / 64, abs=1)
            assert drawn["y"] - frame["y"] == pytest.approx(frame["height"] * top / 48, abs=1)
        for word, weights in enumerate(grid["attention"]["weights"]):
            second.get_by_role("button").nth(word).hover()
            expected = [255 * 0.75 * (1 - weight / max(weights)) for weight in weights]
            assert [*map(int, shade.evaluate(ALPHAS).split(","))] == pytest.approx(expected, abs=1)
        page.get_by_role("heading", name="Captions").hover()
        expect(shade).to_be_hidden()


def test_the_gallery_works_by_keyboard_and_by_touch(browser, report):
    with visit(browser, report.as_uri(), viewport=PHONE, has_touch=True) as page:
        first, second = page.locator("article").first.get_by_role("toolbar").all()
        words = first.get_by_role("button")
        page.get_by_label("Sort by").focus()
        for key, word in [
            ("Tab", words.first),
            ("ArrowRight", words.nth(1)),
            ("End", words.last),
            ("Tab", second.get_by_role("button").first),
            ("Shift+Tab", words.last),
        ]:
            page.keyboard.press(key)
            expect(word).to_be_focused()
            expect(word).to_have_class("lit")
            expect(page.locator(".lit")).to_have_count(1)
        words.nth(1).tap()
        expect(words.nth(1)).to_have_class("lit")
        expect(page.locator("canvas").first).to_be_visible()


def test_the_report_shows_both_directions_and_users_text_as_it_is(browser, report):
    card = report_data(report)["cards"][0]
    with visit(browser, report.as_uri()) as page:
        article = page.locator("article", has_text=card["name"])
        winner, loser = card["runs"][0]["candidates"]
        expect(article.locator(".directions li")).to_have_count(2)
        for selector, found in {"li.chosen": winner, "li:not(.chosen)": loser}.items():
            row = article.locator(f".directions {selector}")
            expect(row).to_contain_text(found["direction"] + found["caption"])
        expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        expect(page.locator("dt").last).to_have_text("<b>second")


def test_a_photograph_is_chosen_by_keyboard_and_captioned(browser, url, captioner, photo, tmp_path):
    named = shutil.copy(photo, tmp_path / "<img src=x onerror=alert(1)>.png")
    with visit(browser, url) as page:
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
        chooser.value.set_files(named)
        words = page.get_by_role("toolbar").get_by_role("button")
        expect(words).to_have_text(captioner.caption(photo).text.split(" "))
        expect(page.get_by_role("status")).to_have_text(named.name)
        expect(page.get_by_role("img")).to_have_js_property("naturalWidth", 80)
        page.keyboard.press("Tab")
        expect(words.first).to_have_class("lit")
        expect(page.locator("canvas")).to_be_visible()


def test_dropped_files_get_a_caption_or_a_reason(browser, url, photo):
    with visit(browser, url) as page:
        for name, content, status in [
            ("a.png", photo.read_bytes(), "a.png"),
            ("notes.txt", b"words", "notes.txt: not an image in a format that can be read"),
            ("huge.png", bytes(100_001), "huge.png: above the limit of 0.1 MB"),
        ]:
            page.evaluate(DROP, [name, list(content)])
            expect(page.get_by_role("status")).to_have_text(status)
            expect(page.locator("#result")).to_be_visible(visible=name == "a.png")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("viewport", [PHONE, WIDE], ids=["phone", "wide"])
def test_both_pages_fit_and_follow_the_colour_scheme(browser, report, url, photo, viewport, scheme):
    for name, address in {"report": report.as_uri(), "server": url}.items():
        with visit(browser, address, viewport=viewport, color_scheme=scheme) as page:
            if name == "server":
                page.locator("#file").set_input_files(photo)
            page.get_by_role("toolbar").first.get_by_role("button").first.focus()
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
            paper, ink = (
                int(page.evaluate(f"getComputedStyle(document.body).{part}.match(/\\d+/)[0]"))
                for part in ("backgroundColor", "color")
            )
            assert (paper - ink if scheme == "light" else ink - paper) > 180
            if folder := os.environ.get("CAPTIONER_SCREENSHOTS"):
                path = Path(folder, f"{name}-{viewport['width']}-{scheme}.png")
                page.screenshot(path=path, full_page=True)
