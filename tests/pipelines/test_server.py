import asyncio
import io
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from click.testing import CliRunner
from PIL import Image

from captioner import Captioner
from pipelines.commands import main
from pipelines.server import Limits, create_app
from pipelines.server.app import Batcher
from tests.support.pages import PATIENCE, serving
from tests.support.tiny import make_image_run

LIMITS = Limits(upload_bytes=100_000, queue=5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def captioner(run):
    return Captioner.load(run, device="cpu")


@pytest.fixture(scope="module")
def url(captioner):
    with serving(create_app(captioner, LIMITS)) as address:
        yield address


@pytest.fixture(scope="module")
def photos(run):
    return sorted((run.parent / "images").iterdir())


def call(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        return session.request(method, url, timeout=PATIENCE, **options)


def post(url, data=None, **options):
    return call("POST", f"{url}api/caption", data=data, **options)


def wait_for_queue(url, length):
    deadline = time.monotonic() + PATIENCE
    while call("GET", f"{url}api/info").json()["queued"] != length:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_upload(url):
    """A connection that has sent half of its body."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE)
    connection.sendall(b"POST /api/caption HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 4\r\n\r\nab")
    return connection


def test_a_body_and_a_form_get_the_caption_of_the_python_api(url, captioner, photos):
    expected = captioner.caption(photos[1], attention=True)
    plain = post(url, photos[1].read_bytes()).json()
    assert (plain["caption"], plain["direction"]) == (expected.text, expected.direction)
    assert (plain["width"], plain["height"]) == (80, 48)
    assert not {"attention", "preview"} & plain.keys()
    files = {"image": ("photo.png", photos[1].read_bytes())}
    full = post(url, files=files, params={"attention": True, "preview": True}).json()
    assert full.items() >= plain.items()
    np.testing.assert_allclose(full["attention"]["weights"], expected.attention.weights, atol=1e-4)
    assert full["preview"].startswith("data:image/jpeg;base64,")


def test_sizes_and_boxes_are_those_of_the_upright_image(url):
    exif, sideways = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (80, 40)).save(sideways, "JPEG", exif=exif)
    reply = post(url, sideways.getvalue(), params={"attention": True}).json()
    assert [reply["width"], reply["height"]] == reply["attention"]["boxes"][-1][2:] == [40, 80]


def test_bad_requests_get_one_line_and_give_their_place_back(url, photos):
    photo = photos[0].read_bytes()
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for options, status, message in [
        ({}, 400, "empty"),
        ({"data": b"words"}, 422, "not an image"),
        ({"data": photo[:200]}, 422, "cannot be read"),
        ({"data": bytes(100_001)}, 413, "limit of 0.1 MB"),
        ({"data": iter([bytes(60_000)] * 2)}, 413, "limit of 0.1 MB"),
        ({"files": {"image": bytes(100_001)}}, 413, "limit of 0.1 MB"),
        ({"files": {"a": photo, "b": photo}}, 400, "2 files"),
        ({"data": b"no form", "headers": form}, 400, ""),
        ({"data": photo, "params": {"attention": "maybe"}}, 422, "attention: "),
        ({"data": photo, "params": {"beam": 5}}, 422, "beam: "),
    ]:
        reply = post(url, **options)
        assert reply.status_code == status, reply.text
        assert message in reply.json()["detail"]
    wait_for_queue(url, 0)


def test_another_sites_host_or_origin_is_refused_unless_it_is_named(url, captioner, photos):
    photo, port = photos[0].read_bytes(), urlsplit(url).port
    ours = [{"Origin": url[:-1]}, {"Host": f"localhost:{port}"}, {"Host": f"[::1]:{port}"}]
    named = [{"Host": "Photos.example:8443"}, {"Origin": "https://photos.example"}]
    named += [{"Host": "photos.example", "Origin": "http://photos.example"}]
    others = [{"Origin": "null"}, {"Origin": f"http://127.0.0.1:{port + 1}"}]
    others += [{"Host": "localhost.example"}, {"Origin": "http://photos.example.org"}]
    with serving(create_app(captioner, hosts=["photos.example"])) as proxied:
        assert all(post(proxied, photo, headers=headers).ok for headers in named)
        assert {post(proxied, photo, headers=headers).status_code for headers in others} == {403}
    assert all(post(url, photo, headers=headers).ok for headers in ours)
    for headers in named + others:
        assert "--allow-host" in post(url, photo, headers=headers).json()["detail"]
        for route in ("", "api/info", "openapi.json"):
            assert call("GET", url + route, headers=headers).status_code == 403


def test_a_path_or_url_is_not_followed(url, photos):
    for name in (str(photos[0]), photos[0].as_uri(), f"{url}api/info"):
        assert post(url, name.encode()).status_code == 422
        assert post(url, json={"url": name, "path": name, "image": name}).status_code == 422
        assert post(url, files={"image": (None, name)}).status_code == 400
        assert post(url, files={"image": (name, b"")}).status_code == 400
        assert post(url, params={"url": name, "path": name}).status_code == 422


def test_waiting_requests_share_a_batch_and_one_too_many_is_refused(
    url, captioner, photos, monkeypatch
):
    expected = [captioner.caption(photo).logprob for photo in photos[:5]]
    outcomes, sizes = type(captioner).outcomes, []
    busy, release = threading.Event(), threading.Event()
    submit, submitted = Batcher.submit, threading.Semaphore(0)

    def held_up(self, images, *steering, **options):
        sizes.append(len(images))
        busy.set()
        assert release.wait(PATIENCE)
        return outcomes(self, images, *steering, **options)

    monkeypatch.setattr(type(captioner), "outcomes", held_up)
    monkeypatch.setattr(Batcher, "submit", lambda *job: (submitted.release(), submit(*job))[1])
    bodies = [photo.read_bytes() for photo in photos[:5]]
    bodies[2] = b"damaged"
    with ThreadPoolExecutor(5) as pool:
        try:
            pending = [pool.submit(post, url, bodies[0])]
            assert busy.wait(PATIENCE)
            pending += [
                pool.submit(post, url, bodies[n], params={"attention": n == 3}) for n in range(1, 5)
            ]
            assert all(submitted.acquire(timeout=PATIENCE) for _ in bodies)
            refused = post(url, bodies[0])
        finally:
            release.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert sizes == [1, 4]
    replies = [future.result() for future in pending]
    assert [reply.status_code for reply in replies] == [200, 200, 422, 200, 200]
    for n in (0, 1, 3, 4):
        assert replies[n].json()["logprob"] == pytest.approx(expected[n], abs=1e-4)
        assert ("attention" in replies[n].json()) == (n == 3)


def test_a_failing_or_cancelled_job_does_not_sink_its_batch():
    async def together():
        batcher = Batcher(lambda numbers: [6 // n for n in numbers], batch_size=4)
        tasks = [asyncio.create_task(batcher.submit(n)) for n in (6, 1, 0, 2, 3)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await asyncio.gather(*tasks[1:], return_exceptions=True)

    first, failed, *rest = asyncio.run(together())
    assert (first, type(failed), rest) == (6, ZeroDivisionError, [3, 2])


def test_a_failure_of_the_model_keeps_its_message_from_the_client(
    url, captioner, photos, monkeypatch
):
    def fail(*_, **__):
        raise RuntimeError("/home/someone/weights")

    with monkeypatch.context() as patch:
        patch.setattr(type(captioner), "outcomes", fail)
        reply = post(url, photos[0].read_bytes())
    assert reply.status_code == 500 and "someone" not in reply.text
    assert post(url, photos[0].read_bytes()).ok


def test_broken_off_and_stalled_uploads_give_their_place_back(url, captioner):
    with start_upload(url):
        wait_for_queue(url, 1)
    wait_for_queue(url, 0)
    with serving(create_app(captioner, Limits(upload_seconds=0.05))) as impatient:
        with start_upload(impatient) as connection:
            assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 408")
        wait_for_queue(impatient, 0)


def test_the_schema_describes_the_whole_reply(url, photos):
    schema = call("GET", f"{url}openapi.json").json()
    assert set(schema["paths"]) == {"/api/caption", "/api/info"}
    operation = schema["paths"]["/api/caption"]["post"]
    assert set(operation["responses"]) == {"200", "400", "403", "408", "413", "422", "500", "503"}
    reply = post(url, photos[0].read_bytes(), params={"attention": True, "preview": True}).json()
    described = schema["components"]["schemas"]["CaptionReply"]["properties"]
    assert described.keys() == reply.keys() | {"names"}  # which this model has none of


def test_a_busy_port_is_refused_in_one_line(run, url):
    port = urlsplit(url).port
    result = CliRunner().invoke(main, ["serve", "--run", str(run), "--port", str(port)])
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: cannot listen on 127.0.0.1:{port} (Address already")


def test_the_missing_extra_is_named(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "pipelines.server")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    result = CliRunner().invoke(main, ["serve", "--run", str(run), "--port", "0"])
    assert result.exit_code == 1 and "'server' extra" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_and_ends_quietly_in_mid_upload(run, photos, stop):
    # A test run in the background would pass on its own deafness to Ctrl-C.
    script = "import signal; signal.signal(2, signal.default_int_handler); "
    script += "from pipelines.commands import main; main()"
    command = [sys.executable, "-c", script, "serve", "--run", run, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert urlsplit(url).hostname == "127.0.0.1"
            assert post(url, photos[0].read_bytes()).json()["caption"]
            with start_upload(url) as stalled:
                wait_for_queue(url, 1)
                server.send_signal(stop)
                assert stalled.makefile("rb").readline().startswith(b"HTTP/1.1 503")
            _, errors = server.communicate(timeout=PATIENCE)
        finally:
            server.kill()
    assert server.returncode == 0 and b"Traceback" not in errors
