"""Finding weights, against a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants, save_torch_state_dict

from extract.base.errors import ExtractError
from extract.networks.hub import Repository
from extract.networks.weights import read_state_dict
from extract.spec import ExtractorSpec

STATE = {name: torch.full((100,), float(n)) for n, name in enumerate("abc")}


class Handler(BaseHTTPRequestHandler):
    """Serves OWNER/NAME/COMMIT/FILE of the server's folder. The last commit is `main`."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commits = sorted((self.server.folder / repository).glob("*"))
        chosen = [commit for commit in commits if revision in ("main", commit.name)]
        data, headers = b"", {"X-Repo-Commit": chosen[-1].name} if chosen else {}
        if repository == "someone/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not commits:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not chosen:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not (chosen[-1] / name).is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, data = 200, (chosen[-1] / name).read_bytes()
            headers["ETag"] = hashlib.sha256(data).hexdigest()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = tmp_path / "hub", []
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def publish(hub, state=STATE, commit="a", architecture="test_vit", **options):
    (folder := hub.folder / "someone/tiny" / (commit * 40)).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"architecture": architecture}))
    if state:
        save_torch_state_dict(state, folder, **options)
    return folder


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize(("shard_size", "files"), [(500, 4), (10**6, 1)])
def test_weights_are_found_in_each_form_and_then_in_the_cache(hub, safe, shard_size, files):
    folder = publish(hub, safe_serialization=safe, max_shard_size=shard_size)
    weights = Repository.at("someone/tiny", "").weights()
    torch.testing.assert_close(read_state_dict(weights.path), STATE)
    assert (len(weights.files), weights.revision) == (files, "a" * 40)
    assert Repository.at(str(folder), "").weights().digest == weights.digest
    hub.requests.clear()
    assert (Repository.at("someone/tiny", "").weights(), hub.requests) == (weights, [])


def test_a_changed_shard_changes_the_digest(hub):
    one, other = (
        publish(hub, STATE | {"c": torch.full((100,), value)}, commit, max_shard_size=500)
        for commit, value in (("a", 1.0), ("b", 2.0))
    )
    assert Repository(str(one)).weights().digest != Repository(str(other)).weights().digest


@pytest.mark.parametrize(
    ("name", "revision", "offline", "cause"),
    [
        ("someone/gated", "", False, "it is gated"),
        ("someone/tinny", "", False, "misspelt"),
        ("some one/tiny", "", False, "misspelt"),
        ("someone/tiny", "v9", False, "no revision v9"),
        ("someone/tiny", "", False, "holds no model.safetensors or"),
        ("someone/tiny", "", True, "offline"),
    ],
)
def test_a_failure_names_its_cause(hub, monkeypatch, name, revision, offline, cause):
    publish(hub, state=None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(ExtractError, match=f"{name}: [^:]*{cause}"):
        Repository.at(name, revision).weights()


def test_a_view_stays_at_the_revision_that_it_began_with(hub):
    def views(changes, **options):
        return ExtractorSpec.resolve(["mine"], changes, **options).views

    named = {"mine.backbone": "hf-hub:someone/tiny"}
    publish(hub, timm.create_model("test_vit").state_dict())
    first = views(named)
    publish(hub, commit="b", architecture="test_resnet")
    (next(hub.folder.parent.glob("cache/*/refs")) / "main").unlink()
    assert views(named)["mine"].identity["backbone"] == "test_resnet"
    assert views({}, recorded=first) == views(named, recorded=first) == first
