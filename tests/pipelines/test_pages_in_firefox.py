"""The main walk through each page, in a second engine. Playwright cannot drive a stock Firefox."""

import os
import shutil
import socket

import pytest
from marionette_driver import By, Keys, Wait
from marionette_driver.marionette import Marionette

from captioner import Captioner, read_captions, write_report
from pipelines.server import create_app
from tests.support.pages import MARKUP, PATIENCE, report_data, serving
from tests.support.tiny import make_image_run

pytestmark = pytest.mark.slow

OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(downloads, tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs firefox on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    saving = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    home = tmp_path_factory.mktemp("firefox")
    browser = Marionette(
        port=port,
        bin=program,
        headless=True,
        prefs=OFFLINE | saving,
        workspace=str(home),
        gecko_log=str(home / "log"),
    )
    browser.start_session()
    yield browser
    browser.quit(in_app=False)
    browser.cleanup()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("served"))


def find(firefox, selector):
    return firefox.find_elements(By.CSS_SELECTOR, selector)


def assert_that_keys_light_words(firefox):
    first, second, *_ = find(firefox, "[role=toolbar] button")
    first.send_keys(Keys.ARROW_RIGHT)
    assert find(firefox, ".lit") == [second]
    assert find(firefox, "canvas")[0].is_displayed()


def test_photographs_are_captioned_corrected_and_saved(firefox, run, downloads):
    model, photos = Captioner.load(run, device="cpu"), sorted(run.parent.glob("images/*"))[:2]
    with serving(create_app(model)) as url:
        firefox.navigate(url)
        find(firefox, "#file")[0].send_keys("\n".join(map(str, photos)))
        [status] = find(firefox, "#status")
        Wait(firefox, PATIENCE).until(lambda _: status.text == "2 of 2 captioned")
        Wait(firefox, PATIENCE).until(lambda _: find(firefox, "textarea:focus"))
        Wait(firefox, PATIENCE).until(lambda _: len(find(firefox, "[role=toolbar]")) == 2)
    assert_that_keys_light_words(firefox)
    editor = find(firefox, f"textarea[aria-label$='{photos[0].name}']")[0]
    editor.clear()
    editor.send_keys(MARKUP)
    find(firefox, "#save")[0].click()
    saved = downloads / "captions.jsonl"
    Wait(firefox, PATIENCE).until(lambda _: saved.exists() and saved.stat().st_size)
    assert [(image.name, *image.captions) for image in read_captions(saved).images] == [
        (photos[0].name, MARKUP),
        (photos[1].name, model.caption(photos[1]).text),
    ]


def test_the_report_is_searched_and_shows_attention(firefox, run, tmp_path):
    report = write_report(run, tmp_path / "report.html", split="train").path
    cards = report_data(report)["cards"]
    firefox.navigate(report.as_uri())
    assert len(find(firefox, "article")) == len(cards) > 1
    assert_that_keys_light_words(firefox)
    find(firefox, "#search")[0].send_keys(cards[1]["name"])
    assert [h.text for h in find(firefox, "article h3") if h.is_displayed()] == [cards[1]["name"]]
