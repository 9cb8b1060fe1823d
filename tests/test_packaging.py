"""Installs as a user makes them, and the promises of the Docker files."""

import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from captioner import Captioner, write_bundle
from tests.support.tiny import make_images
from tests.support.walks import follow

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("captioner", "extract", "pipelines")
PATIENCE = 3600  # seconds
COCO = ROOT.parent / "shared/data/coco/train2017"
PHOTOS = {"bus": 252639, "elephants": 54718, "panda": 249346, "pitcher": 433998}
OBJECTS = ROOT.parent / "shared/data/objects/images"
PANDAS = ("192fc350e7", "2c54ceb6ea", "9c0cb71cc9", "a6c1588eb2")
UNSEEN_PANDA = "16d6339a85"
WALKS_PORT = 8642
OUTSIDE = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*command, cwd, status=0):
    done = subprocess.run(
        command, cwd=cwd, env=OUTSIDE, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done


def walk(page, programs, folder):
    folder.mkdir(exist_ok=True)
    environment = OUTSIDE | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    follow((ROOT / "docs/tutorials" / page).read_text("utf-8"), folder, environment, PATIENCE)


def zoo(folder):
    """The photographs of first-model.md."""
    pictures = {f"photos/{n}": OBJECTS / f"{name}.jpg" for n, name in enumerate(PANDAS, 1)}
    pictures["new/6"] = OBJECTS / f"{UNSEEN_PANDA}.jpg"
    sources = {"photos/5": "elephants", "new/7": "bus"}
    pictures |= {place: COCO / f"{PHOTOS[name]:012}.jpg" for place, name in sources.items()}
    for place, source in pictures.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / f"{place}.jpg")
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("captioner-*.whl")
    return built


@pytest.fixture
def programs(tmp_path):
    """The bin folder of an empty environment, which is removed: torch fills gigabytes."""
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    yield tmp_path / "environment/bin"
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()]
    sources = {path.relative_to(ROOT).as_posix() for path in files}
    assert packed == {name for name in sources if "__pycache__" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_runs_the_demo_the_walks_and_the_outside_model(source, request, tmp_path):
    if source == "git" and not os.environ.get("CAPTIONER_TEST_GIT_INSTALL"):
        pytest.skip("set CAPTIONER_TEST_GIT_INSTALL=1 to install the last commit by its git URL")
    git_url = f"git+file://localhost{ROOT}"  # With extras, an older pip wants a host in it.
    target = git_url if source == "git" else request.getfixturevalue("wheel").as_uri()
    programs, work = request.getfixturevalue("programs"), tmp_path / "work"
    work.mkdir()
    run(programs / "pip", "install", "--no-compile", target, "pytest", cwd=work)
    for name in PACKAGES:
        (work / f"{name}.py").write_text(f"raise SystemExit('imported a stray {name}.py')\n")

    demo = json.loads(run(programs / "captioner", "demo", "--json", cwd=work).stdout)

    right = [scene["right"] for scene in demo["scenes"]]
    assert sum(right) > len(right) / 2, demo["scenes"]
    assert "data:image/jpeg" in (work / demo["report"]).read_text("utf-8")
    first = run(programs / "captioner", "caption", demo["scenes"][0]["image"], "--json", cwd=work)
    assert "everyday model" in first.stderr
    assert len(json.loads(first.stdout)[0]["caption"].split()) > 3
    refusal = run(programs / "captioner", "serve", "--run", demo["run"], cwd=work, status=1)
    assert "'server' extra" in refusal.stderr

    for name in PACKAGES:
        (work / f"{name}.py").unlink()
    walk("first-table.md", programs, work)  # whose demo is already done
    run(programs / "pip", "install", "--no-compile", f"captioner[onnx,server] @ {target}", cwd=work)

    example = shutil.copytree(ROOT / "examples/outside_model", tmp_path / "example")
    assert " passed" in run(programs / "pytest", "-k", "contract", cwd=example).stdout
    run(programs / "pip", "install", "--no-deps", example, cwd=work)
    known = run(programs / "captioner", "train", "--captions=x", "--model=?", cwd=work, status=2)
    assert "glimpse" in known.stderr
    assert " passed" in run(programs / "pytest", "-k", "learns", cwd=example).stdout

    if not (COCO.is_dir() and OBJECTS.is_dir()):
        pytest.skip("all else passed, but two walks need the photographs in ../shared/data")
    (photos := tmp_path / "first/photos").mkdir(parents=True)
    for name, number in PHOTOS.items():
        shutil.copy(COCO / f"{number:012}.jpg", photos / f"{name}.jpg")
    walk("first-captions.md", programs, photos.parent)
    socket.create_server(("127.0.0.1", WALKS_PORT)).close()  # or another program would be asked
    walk("first-model.md", programs, zoo(tmp_path / "zoo"))


@pytest.mark.slow
def test_an_onnx_bundle_gives_torchs_captions_in_a_small_environment(wheel, programs, tmp_path):
    """Of COCO photographs where the reference data is, and else of noise."""
    photos = sorted(COCO.glob("*.jpg")) or make_images(tmp_path / "photos", 4)
    bundle = write_bundle(None, tmp_path / "bundle", format="onnx").path
    run(programs / "pip", "install", "-r", bundle / "requirements.txt", cwd=tmp_path)
    run(programs / "pip", "install", "--no-deps", wheel, cwd=tmp_path)
    run(programs / "pip", "install", "fastapi", "python-multipart", "uvicorn", cwd=tmp_path)
    files = [path for path in programs.parent.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 500e6
    run(programs / "python", "-c", "import torch", cwd=tmp_path, status=1)

    done = run(programs / "captioner", "caption", *photos, "--run", bundle, "--json", cwd=tmp_path)

    exact = Captioner.load(device="cpu", settings={"precision": "float32"})
    expected = [caption.text for caption in exact.caption_all(photos)]
    said = {Path(row["image"]).stem: row["caption"] for row in json.loads(done.stdout)}
    assert sum(a != b for a, b in zip(said.values(), expected, strict=True)) < 2
    if COCO.is_dir():
        assert "panda" in said[f"{PHOTOS['panda']:012}"].split()


def compose_services(name):
    return yaml.safe_load((ROOT / "docker" / name).read_text())["services"]


def test_the_cluster_publishes_no_port_and_asks_for_a_token():
    for name in ("compose.yaml", "compose.cuda.yaml"):
        for service in compose_services(name).values():
            assert not {"ports", "network_mode", "privileged"} & service.keys()
    for service in compose_services("compose.yaml").values():
        assert service["environment"]["RAY_AUTH_MODE"] == "token"
        assert service["environment"]["RAY_AUTH_TOKEN"].startswith("${RAY_AUTH_TOKEN:?")


@pytest.mark.slow
def test_the_installed_ray_knows_the_cluster_s_options():
    only_parse = """
import sys
from ray.scripts.scripts import start
print(start.make_context("start", sys.argv[1:]).params["head"])
"""
    for name, service in compose_services("compose.yaml").items():
        words = [*service["entrypoint"], *service["command"]]
        assert words[:2] == ["ray", "start"]
        options = [word.replace("${CAPTIONER_WORKER_CPUS:-2}", "2") for word in words[2:]]
        parsed = run(sys.executable, "-c", only_parse, *options, cwd=ROOT)
        assert parsed.stdout.split()[-1] == str(name == "head")
