"""Checking and correcting captions, in Chromium: a finished job's, and those of uploads."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from captioner import Captioner, caption_images, read_captions
from pipelines.captioning.caption import Candidate, Caption
from pipelines.server import create_app, create_review_app
from tests.support.jobs import NAMES, Guesser, paint_photos, use_guesser
from tests.support.pages import MARKUP, chromium, serving, visit

pytestmark = pytest.mark.slow

LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 375, "height": 667}
IS_IN_VIEW = """card => card.getBoundingClientRect().bottom <= innerHeight
    && card.getBoundingClientRect().top >= bar.getBoundingClientRect().bottom"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    use_guesser(tmp_path, monkeypatch)


@pytest.fixture
def uploads():
    with serving(create_app(Captioner.load())) as url:
        yield url


def job(count, out="out.csv"):
    paint_photos(count)
    caption_images("photos", out)
    return create_review_app(out)


def captions(path):
    return {image.name: " / ".join(image.captions) for image in read_captions(path).images}


def editor(page):
    return page.locator("textarea:focus")


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    download.value.save_as("saved.jsonl")
    return captions("saved.jsonl")


def drop(page, *paths):
    """As the system does, with real files and folders."""
    data = {"items": [], "files": [str(Path(p).absolute()) for p in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 50, "y": 50, "data": data})


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_each_caption_takes_one_key_least_sure_first_with_its_card_in_view(browser, viewport):
    with serving(job(23)) as url, visit(browser, url, viewport=viewport) as page:
        for number in reversed(range(23)):
            expect(editor(page)).to_have_value(f"a thing {number}")
            card = page.locator("article:focus-within")
            expect(card.get_by_role("img")).to_have_js_property("naturalWidth", 8)
            assert card.evaluate(IS_IN_VIEW)
            if number == 20:
                page.keyboard.type(", asleep")
                if shots := os.environ.get("CAPTIONER_SCREENSHOTS"):
                    page.screenshot(path=Path(shots, f"review-{viewport['width']}.png"))
            page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("23 of 23 accepted and saved")
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        page.keyboard.press("Shift+Enter")
        expect(editor(page)).to_have_value("a thing 1")
    assert captions("out.csv") == {
        f"photos/{n:02d}.bmp": f"a thing {n}" + ", asleep" * (n == 20) for n in range(23)
    }


def test_the_models_other_sentences_and_names_are_offered(browser):
    with serving(job(1)) as url, visit(browser, url) as page:
        others, names = (page.get_by_label(label) for label in ("Other sentences", "Names"))
        expect(others.get_by_role("button")).to_have_text(["an item 0", "some object 0"])
        expect(names.get_by_role("button")).to_have_text(NAMES)
        others.get_by_text("some object 0").click()
        editor(page).evaluate("box => box.setSelectionRange(5, 11)")
        names.get_by_text("violin").click()
        page.keyboard.press("End")
        names.get_by_text(MARKUP).click()
        expect(editor(page)).to_have_value(f"some violin 0 {MARKUP}")


def test_sentences_that_differ_only_by_capitals_are_offered_once(browser, monkeypatch):
    texts = ["a dog", "A dog", "a Labrador", "a labrador", "a puppy"]
    found = tuple(Candidate(text, -1.0 - rank) for rank, text in enumerate(texts))
    caption = Caption(texts[0], -1.0, candidates=found, confidence=0.9)
    monkeypatch.setattr(Guesser, "_caption", lambda *_: caption)
    with serving(job(1)) as url, visit(browser, url) as page:
        offered = page.get_by_label("Other sentences").get_by_role("button")
        expect(offered).to_have_text(["a Labrador", "a puppy"])


def test_corrections_outlast_a_stopped_server_and_a_reload(browser):
    with visit(browser, None, tolerated="net::ERR_") as page:
        status = page.get_by_role("status")
        with serving(job(3)) as url:
            page.goto(url)
            expect(page.get_by_role("img")).to_have_count(3)
        editor(page).fill("Rex")
        page.keyboard.press("Enter")
        page.keyboard.type(", half typ")
        expect(status).to_contain_text("1 waiting to be saved")
        expect(status).to_contain_text("the server does not answer")
        page.goto("about:blank")
        with serving(create_review_app("out.csv"), urlsplit(url).port):
            page.goto(url)
            expect(status).to_have_text("1 of 3 accepted and saved · 1 edited but not accepted")
            expect(editor(page)).to_have_value("a thing 1, half typ")
        page.keyboard.type("ed\n")
        expect(status).to_contain_text("the server does not answer")
        with serving(create_review_app("out.csv"), urlsplit(url).port):
            expect(status).to_have_text("2 of 3 accepted and saved")
    assert [*captions("out.csv").values()] == ["a thing 0", "a thing 1, half typed", "Rex"]


def test_an_edit_made_in_the_file_is_replaced_only_when_the_person_has_seen_it(browser):
    with serving(job(1)) as url, visit(browser, url) as page:
        editor(page).fill("mine")
        Path("out.csv").write_text(Path("out.csv").read_text().replace("a thing 0", "theirs"))
        page.keyboard.press("Enter")
        expect(page.locator("article")).to_contain_text("the file now has “theirs”")
        assert captions("out.csv") == {"photos/00.bmp": "theirs"}
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("1 of 1 accepted and saved")
    assert captions("out.csv") == {"photos/00.bmp": "mine"}


def test_of_5000_pictures_one_page_is_drawn_and_fetched(browser):
    fetched = []
    with serving(job(5000, "out.jsonl")) as url, visit(browser, None) as page:
        page.on("request", lambda request: "api/picture" in request.url and fetched.append(request))
        page.goto(url)
        expect(page.get_by_role("img")).to_have_count(20)
        assert len(fetched) == 20
        for _ in range(25):
            page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("25 of 5000 accepted and saved")
        expect(page.get_by_role("navigation")).to_contain_text("Page 2 of 250")
        expect(page.locator("article")).to_have_count(20)
    assert Path("out.jsonl").read_text().count('"reviewed": true') == 25


def test_corrections_of_uploads_outlast_a_cancelled_download_and_a_reload(browser, uploads):
    paint_photos(3)
    with visit(browser, uploads, accept_downloads=False) as page:
        status = page.get_by_role("status")
        page.locator("#folder").set_input_files("photos")
        expect(editor(page)).to_have_value("a thing 2")
        editor(page).fill("Rex")
        page.keyboard.press("Enter")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.failure()
        expect(status).to_contain_text("asked the browser to download 3")
        page.get_by_role("textbox").nth(1).fill("half typ")
        expect(status).to_have_text("3 of 3 captioned · 1 accepted")
        page.reload()
        expect(page.get_by_role("img")).to_have_count(3)
        texts = [box.input_value() for box in page.get_by_role("textbox").all()]
        assert texts == ["half typ", "a thing 0", "Rex"]


def test_another_model_captions_a_photograph_again_and_the_correction_stays(browser):
    paint_photos(2)
    with visit(browser, None) as page:
        with serving(create_app(Captioner.load())) as url:
            page.goto(url)
            drop(page, "photos")
            editor(page).fill("Rex")
        other = Captioner.load(settings={"opening": "see "})
        with serving(create_app(other), urlsplit(url).port):
            page.reload()
            expect(editor(page)).to_have_value("Rex")
            drop(page, "photos")
            expect(page.get_by_label("Caption of photos/00.bmp").first).to_have_value(
                "see a thing 0"
            )
            expect(page.get_by_role("status")).to_have_text("2 of 2 captioned")
            assert downloaded(page) == {"photos/00.bmp": "see a thing 0", "photos/01.bmp": "Rex"}


def test_following_the_advice_on_a_clash_saves_each_photograph_once(browser, uploads):
    paint_photos(1, "all/a/photos")
    paint_photos(2, "all/b/photos")
    Path("all/b/photos/01.bmp").replace("all/b/photos/00.bmp")
    with visit(browser, uploads) as page:
        status = page.get_by_role("status")
        drop(page, "all/a/photos", "all/b/photos")
        expect(status).to_contain_text("1 of 1 captioned · 1 not added, such as “photos (1)”")
        drop(page, "all/b/photos")
        expect(status).to_have_text("1 of 2 captioned · 1 failed")
        expect(page.locator("h3")).to_have_text(["photos/00.bmp"] * 2)
        expect(page.get_by_text("add a folder that holds them both")).to_be_visible()
        editor(page).fill("Rex")
        drop(page, "all")
        expect(status).to_have_text("2 of 2 captioned · 1 already here")
        expected = {"all/a/photos/00.bmp": "Rex", "all/b/photos/00.bmp": "a thing 1"}
        assert downloaded(page) == expected
        page.reload()
        assert downloaded(page) == expected


def test_failed_cards_are_all_tried_again_and_a_removed_one_stays_away(browser, uploads):
    paint_photos(3)
    with visit(browser, uploads) as page:
        status, refusal = page.get_by_role("status"), json.dumps({"detail": "the model failed"})
        page.route("**/api/caption*", lambda route: route.fulfill(status=500, body=refusal))
        drop(page, "photos")
        expect(status).to_have_text("0 of 3 captioned · 3 failed")
        page.unroute("**/api/caption*")
        page.get_by_role("button", name="Retry all").click()
        expect(status).to_have_text("3 of 3 captioned")
        page.locator("article", has_text="01.bmp").get_by_role("button", name="Remove").click()
        assert [*downloaded(page)] == ["photos/00.bmp", "photos/02.bmp"]
        page.reload()
        expect(status).to_have_text("2 of 2 captioned")
        page.get_by_role("button", name="Remove all").click()
        expect(page.locator("article")).to_have_count(0)
