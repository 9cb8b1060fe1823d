import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from captioner import Captioner, RunFolder, read_captions, write_report
from pipelines.server import Limits, create_app
from tests.support.pages import MARKUP, chromium, report_data, serving, visit
from tests.support.tiny import make_image_run, make_run, train_tiny

pytestmark = pytest.mark.slow

PHONE, WIDE = {"width": 320, "height": 640}, {"width": 1280, "height": 800}
ALPHAS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.filter((_, n) => n % 4 == 3).join()"""
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    }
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
            expect(row).to_contain_text(f"{found['score']:.2f}".replace("-", "−"))
        assert winner["score"] >= loser["score"] != loser["logprob"]
        expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        expect(page.locator("dt").last).to_have_text("<b>second")


def test_a_photograph_is_chosen_by_keyboard_and_captioned(browser, url, captioner, photo, tmp_path):
    named = shutil.copy(photo, tmp_path / "<img src=x onerror=alert(1)>.png")
    with visit(browser, url) as page:
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Tab")
            # This also gives the browser time to begin watching for the dialog.
            expect(page.locator("#file")).to_be_focused()
            page.keyboard.press("Enter")
        chooser.value.set_files(named)
        words = page.get_by_role("toolbar").get_by_role("button")
        expect(words).to_have_text(captioner.caption(photo).text.split(" "))
        expect(page.get_by_role("status")).to_have_text("1 of 1 captioned")
        expect(page.locator("h3")).to_have_text(named.name)
        expect(page.get_by_role("img")).to_have_js_property("naturalWidth", 80)
        expect(page.get_by_role("textbox")).to_be_focused()
        page.keyboard.press("Shift+Tab")
        expect(words.first).to_have_class("lit")
        expect(page.locator("canvas")).to_be_visible()


def test_files_dropped_together_each_get_a_caption_or_a_reason(browser, url, photo):
    files = {
        "a.png": (photo.read_bytes(), "Confidence 0."),
        "b.png": (photo.read_bytes(), "Confidence 0."),
        "empty.png": (b"", "the file is empty"),
        "huge.png": (bytes(100_001), "above the limit of 0.1 MB"),
        "notes.txt": (b"words", "not an image in a format that can be read"),
    }
    with visit(browser, url, viewport={"width": 1366, "height": 650}) as page:
        page.evaluate(DROP, [[name, list(content)] for name, (content, _) in files.items()])
        page.evaluate(DROP, [["a.png", [1, 2]]])
        expect(page.get_by_role("status")).to_have_text("2 of 6 captioned · 4 failed")
        said = [*(text for _, text in files.values()), "another photograph has this name"]
        page.get_by_label("Order").select_option("arrival")
        expect(page.locator("article")).to_contain_text(said)
    with visit(browser, url, viewport={"width": 1366, "height": 650}) as page:
        page.locator("#file").set_input_files(photo)
        expect(page.get_by_role("toolbar")).to_be_visible()
        expect(page.locator("article")).to_be_in_viewport(ratio=1)


def test_a_folder_is_captioned_corrected_and_trained_on(browser, url, run, captioner, tmp_path):
    folder = shutil.copytree(run.parent / "images", tmp_path / "images")
    (folder / "notes.txt").write_text("no picture")
    with visit(browser, url) as page:
        page.locator("#folder").set_input_files(folder)
        status = page.get_by_role("status")
        expect(status).to_have_text("12 of 12 captioned · 1 passed over as not images")
        page.get_by_label("Caption of images/000.png").fill(f"=a zebra\n{MARKUP}")
        page.get_by_label("Caption of images/001.png").fill(" ")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        download.value.save_as(saved := tmp_path / download.value.suggested_filename)
        expect(status).to_contain_text("download 11, and left out 1")
    first, *others = read_captions(saved).images
    assert (first.name, [*first.captions]) == ("images/000.png", [f"=a zebra {MARKUP}"])
    assert [image.captions[0] for image in others] == [
        captioner.caption(tmp_path / image.name).text for image in others
    ]
    trained = train_tiny(run.parent / "features", saved, tmp_path / "run", model__views="grid")
    assert RunFolder(trained.run).stages()


def test_a_request_that_hangs_times_out_and_can_be_tried_again(browser, captioner, photo):
    hanging = [True]

    def answer(route):
        if not hanging:
            route.continue_()

    with serving(create_app(captioner)) as address, visit(browser, address) as page:
        page.route("**/api/caption*", answer)
        page.evaluate("""() => {
            window.usual = AbortSignal.timeout;
            AbortSignal.timeout = () => usual.call(AbortSignal, 200);
        }""")
        page.locator("#file").set_input_files(photo)
        expect(page.locator("article")).to_contain_text("no answer in 180 s")
        hanging.clear()
        page.evaluate("() => { AbortSignal.timeout = usual; }")
        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("status")).to_have_text("1 of 1 captioned")


def test_the_gallery_is_as_it_was_left_after_going_back(browser, report):
    with visit(browser, report.as_uri()) as page:
        page.get_by_label("Sort by").select_option("worst 0")
        page.get_by_label("Search").fill("red")
        before = names(page)
        page.goto("about:blank")
        page.go_back()
        expect(page.get_by_label("Sort by")).to_have_value("worst 0")
        expect(page.get_by_label("Search")).to_have_value("red")
        assert names(page) == before


def test_one_word_of_two_runs_is_lit_and_a_phone_shows_every_score(browser, report):
    with visit(browser, report.as_uri(), viewport={"width": 375, "height": 700}) as page:
        assert page.locator(".scores").evaluate("box => box.scrollWidth <= box.clientWidth")
        expect(page.get_by_text("among only 5 images, so it is unreliable")).to_be_visible()
        article = page.locator("article").first
        first, second = (
            bar.locator("button").first for bar in article.get_by_role("toolbar").all()
        )
        first.focus()
        focused = article.locator("canvas").evaluate(ALPHAS)
        second.hover()
        expect(second).to_have_class("lit")
        expect(page.locator(".lit")).to_have_count(1)
        page.mouse.move(0, 0)
        expect(first).to_have_class("lit")
        expect(article.locator("canvas")).to_be_visible()
        assert article.locator("canvas").evaluate(ALPHAS) == focused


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
