"""No command writes over an input, a run's or a store's own file, or another writer."""

import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from extract.base.outputs import claim_output
from pipelines.commands import main
from tests.released.observations import HERE
from tests.support.commands import error_of
from tests.support.file_server import file_server

# Every other path that a command takes is an output.
INPUT_OPTIONS = {
    *("--run", "--features", "--captions", "--val-captions", "--test-captions", "--frequencies"),
    *("--config", "--glove", "--init", "--model", "--images", "--font", "--archive", "--folder"),
    *("--text", "--ids", "--instances", "--training-captions", "--relations", "--graphs"),
    *("--names", "--labels", "--review"),  # The last opens only a job's file: see test_review.py.
}
# For each command that has an output: a call that lacks only that, and the files that it reads.
CALLS = {
    "bundle": ("--run runs/photos", []),
    "caption": ("new.png --run runs/photos --format csv", ["new.png"]),
    "demo": ("--workers 0", []),
    "download": ("glove --mirror {server}", []),
    "evaluate": ("--run runs/photos", ["photos.jsonl"]),
    "export": ("imported --format hdf5", []),
    "extract": (
        "new.png --workers 0 --views grid --set grid.backbone=test_resnet"
        " --set grid.weights=random",
        ["new.png"],
    ),
    "frequencies": ("captions.jsonl", ["captions.jsonl"]),
    "import": ("published.h5", ["published.h5"]),
    "report": ("--run runs/photos", ["photos.jsonl"]),
    "score": (
        "released-results.json --captions captions.jsonl --frequencies frequencies.json",
        ["released-results.json", "captions.jsonl", "frequencies.json"],
    ),
    "study": ("lbpf-paper --features imported --captions captions.jsonl", ["captions.jsonl"]),
    "train": ("--features imported --captions captions.jsonl --size small", ["captions.jsonl"]),
}
WRITE_FOLDERS = {"bundle", "--attention", "demo", "download", "extract", "import", "study", "train"}
OWN_FILES = [
    "runs/updown/run.json",
    "runs/updown/xe.safetensors",
    "runs/updown/scst.safetensors",  # which it has yet to write
    "detr/store.json",
    "detr/regions/000001-000000.lmdb",
    "detr/regions/new.html",
]


def outputs():
    context = click.Context(main)
    return [
        (name, option.opts[0])
        for name in main.list_commands(context)
        for option in main.get_command(context, name).params
        if isinstance(option, click.Option) and isinstance(option.type, click.Path)
        if option.opts[0] not in INPUT_OPTIONS
    ]


@pytest.fixture(scope="module")
def server():
    with file_server() as server:
        yield server


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "c25822f" / "fixtures", tmp_path / "work"))
    monkeypatch.setattr("pipelines.demo.flow.draw_scene", lambda _: pytest.fail("the demo began"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def call(command, server):
    return [command, *CALLS[command][0].format(server=server.url).split()]


def test_every_command_with_an_output_is_tried():
    assert {command for command, _ in outputs()} == set(CALLS)


@pytest.mark.parametrize(("command", "option"), outputs())
def test_nothing_is_destroyed(command, option, server):
    inputs = CALLS[command][1]
    for name in inputs:
        Path(f"{name}.html").hardlink_to(name)
    before = contents()
    for target in [*OWN_FILES, *inputs, *(f"{name}.html" for name in inputs)]:
        result = CliRunner().invoke(main, [*call(command, server), option, target])
        error = result.stderr.splitlines()[-1]
        assert result.exit_code in (1, 2) and error.startswith("Error: ") and target in error
        assert Path(target).exists() or "belongs to the" in error  # Only the guard knows these.
        assert contents() == before, target


@pytest.mark.parametrize(("command", "option"), outputs())
def test_a_second_writer_is_refused(command, option, server):
    adds_to_a_folder = command != "bundle" and {command, option} & WRITE_FOLDERS
    with claim_output("out.html", kind="folder" if adds_to_a_folder else "file"):
        error = error_of(*call(command, server), option, "out.html")
    assert "out.html: another process is writing" in error


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [("runs/lbpf", "sweep --run runs/lbpf --save"), ("imported", "compact imported")],
)
def test_a_command_that_changes_its_input_takes_the_lock_too(folder, arguments):
    with claim_output(folder, kind="folder"):
        assert "another process is writing" in error_of(*arguments.split())
